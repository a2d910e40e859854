"""OAuth's flow for installed apps (RFC 8252), with a client of the user's own.

google-auth-oauthlib would write the tokens to its debug log, and its flow needs the browser to
be on the same computer as the kernel.
"""

import base64
import hashlib
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

import requests

from colab_persist_ext.base.addresses import is_private
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import SignInError
from colab_persist_ext.providers.colab.credentials import (
    SCOPES,
    TOKEN_TIMEOUT,
    AuthorizedUser,
    read_json,
)

_GET_A_CLIENT = (
    "In the Google Cloud console, create an OAuth client of the type 'Desktop app' "
    "and download its JSON file."
)
_FIELDS = ("client_id", "client_secret", "auth_uri", "token_uri")


def sign_in(
    client_file: Path, show: Callable[[str], None], ask: Callable[[str], str]
) -> AuthorizedUser:
    client = _read_client(client_file)
    state, verifier = secrets.token_urlsafe(16), secrets.token_urlsafe(48)
    challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"=")
    with _landing_page() as (address, visits):
        request = {
            "client_id": client["client_id"],
            "redirect_uri": address,
            "response_type": "code",
            "scope": " ".join(SCOPES),
            "state": state,
            "code_challenge": challenge,
            "code_challenge_method": "S256",
            "access_type": "offline",
            "prompt": "consent",  # Or a second sign-in would get no refresh token.
        }
        show(f"Open this link and sign in:\n{client['auth_uri']}?{urlencode(request)}")
        pasted = ask("Then press Enter. If the last page does not load, paste its address: ")
    proof = {
        "code": _code_in([*visits, pasted.strip()], state),
        "code_verifier": verifier,
        "redirect_uri": address,
    }
    refresh_token = _redeem(client, proof)
    return AuthorizedUser(
        client["client_id"], client["client_secret"], refresh_token, client["token_uri"]
    )


def _read_client(path: Path) -> dict[str, str]:
    client = read_json(path, _GET_A_CLIENT).get("installed")
    if not isinstance(client, dict) or not all(isinstance(client.get(f), str) for f in _FIELDS):
        raise SignInError(f"{path} is not the file of a desktop OAuth client. {_GET_A_CLIENT}")
    if not (is_private(client["auth_uri"]) and is_private(client["token_uri"])):
        raise SignInError(f"The addresses in {path} must be HTTPS or loopback. {_GET_A_CLIENT}")
    return client


@contextmanager
def _landing_page() -> Iterator[tuple[str, list[str]]]:
    """Serve the page that Google sends the browser to. Yields its address and its visits."""
    visits: list[str] = []

    class Page(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            visits.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(b"Go back to colab-persist and press Enter.")

        def log_message(self, format: str, *arguments: object) -> None:
            """Log nothing, since the request line holds the authorization code."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", visits
        finally:
            server.shutdown()


def _code_in(addresses: list[str], state: str) -> str:
    for address in reversed(addresses):
        answer = dict(parse_qsl(address.partition("?")[2]))
        if answer.get("state") != state:
            continue
        if "code" in answer:
            return answer["code"]
        raise SignInError(
            "Access was not granted. Sign in again and agree. If your OAuth client is in "
            "testing, first add your account to its test users."
        )
    raise SignInError(
        "No answer from Google has arrived for this link. Sign in again, and finish in the "
        "browser first. If its last page does not load, paste that page's whole address."
    )


def _redeem(client: dict[str, str], proof: dict[str, str]) -> str:
    form = {name: client[name] for name in ("client_id", "client_secret")}
    form |= {"grant_type": "authorization_code", **proof}
    problem = "Google's sign-in service gave no usable answer. Check your connection"
    # Raised below, outside the handler, since the errors of `requests` carry the form.
    with logged(OSError, ValueError):
        reply = requests.post(
            client["token_uri"], form, timeout=TOKEN_TIMEOUT, allow_redirects=False
        )
        match reply.json():
            case {"refresh_token": str(refresh_token)}:
                return refresh_token
            case {"error": "invalid_client" | "unauthorized_client"}:
                problem = "Google does not accept this OAuth client. Download its file anew"
            case {"error": _}:
                problem = "Google did not accept the code, which may have expired. Get a new link"
    raise SignInError(f"{problem} and sign in again.")
