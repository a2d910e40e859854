"""Finds the user's Google sign-in and turns it into access tokens. No file is ever changed."""

import base64
import functools
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import requests

from colab_persist_ext.advice import Remedy, remedy
from colab_persist_ext.base import logs
from colab_persist_ext.base.addresses import is_private
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError, ProviderError, SignInError
from colab_persist_ext.providers.base import SignIn, as_tried
from colab_persist_ext.providers.sign_in_files import (
    colab_cli_sign_in,
    default_credentials,
    own_sign_in,
)

if TYPE_CHECKING:
    from google.oauth2.credentials import Credentials

DRIVE_FILE_SCOPE = "https://www.googleapis.com/auth/drive.file"
SCOPES = (
    "openid",
    "https://www.googleapis.com/auth/userinfo.email",
    "https://www.googleapis.com/auth/colaboratory",
    DRIVE_FILE_SCOPE,
)
SIGN_IN_AGAIN = remedy("Sign in with {}.", "login")
TOKEN_TIMEOUT = 20
_KEYRING_SECONDS = 60
_GOOGLE_TOKEN_URL = "https://oauth2.googleapis.com/token"
_SECRETS = ("client_id", "client_secret", "refresh_token")


def read_json(path: Path, next_step: str | Remedy) -> dict[str, Any]:
    """Read a file of secrets. A parser's error holds the whole text, so none is chained."""
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict):
            return content
        problem = "it is not a JSON object"
    except OSError as error:
        problem = error.strerror or type(error).__name__
    except ValueError:
        problem = "it is not JSON"
    raise SignInError(f"Cannot read {path}: {problem}.", next_step)


@dataclass(frozen=True)
class SignInFile:
    """A place where a sign-in may be, and what to do if the one there is no good."""

    name: str
    path: Path
    remedy: Remedy = SIGN_IN_AGAIN

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def read(self) -> dict[str, Any]:
        return read_json(self.path, self.remedy)

    def __str__(self) -> str:
        return f"{self.name} ({self.path})"


class KeyringEntry(SignInFile):
    """The Colab CLI's sign-in in the system keyring, where its newer versions keep it."""

    def exists(self) -> bool:
        return bool(_keyring_token(time.monotonic() // _KEYRING_SECONDS))

    def read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(_keyring_token(time.monotonic() // _KEYRING_SECONDS)))
        except (ValueError, TypeError):
            problem = f"Cannot read {self}: it is not a JSON object."
        raise SignInError(problem, self.remedy)

    def __str__(self) -> str:
        return f"{self.name} (in the system keyring)"


@functools.lru_cache(maxsize=1)
def _keyring_token(period: float) -> str:
    """Read the keyring. It is cached for each `period`, since a read can be slow or prompt."""
    import keyring

    with logged(Exception):  # Each back end has errors of its own for a locked or absent keyring.
        return keyring.get_password("google-colab-cli", "oauth_token") or ""
    return ""


@dataclass(frozen=True)
class AuthorizedUser:
    """The lasting part of a sign-in, as Google's tools store it."""

    client_id: str
    client_secret: str = field(repr=False)
    refresh_token: str = field(repr=False)
    token_uri: str

    @classmethod
    def read(cls, source: SignInFile) -> Self:
        info = source.read()
        token_uri = str(info.get("token_uri") or _GOOGLE_TOKEN_URL)
        missing = [name for name in _SECRETS if not (info.get(name) and type(info[name]) is str)]
        if info.get("type", "authorized_user") != "authorized_user":
            problem = "it is not a person's sign-in, and Colab serves no service accounts"
        elif missing:
            problem = f"it lacks {', '.join(missing)}"
        elif not is_private(token_uri):
            problem = "its token_uri is neither HTTPS nor loopback"
        else:
            return cls(info["client_id"], info["client_secret"], info["refresh_token"], token_uri)
        raise SignInError(f"Cannot use {source}: {problem}.", source.remedy)


@dataclass(frozen=True)
class AccessToken:
    value: str = field(repr=False)
    expires_at: float | None  # On the clock of time.time().


class GoogleAccount:
    """Gives tokens from the first sign-in found. Each use looks again, so a new one counts."""

    def __init__(self, home: Path, credentials: Path | None = None) -> None:
        self._home = home
        self._configured = credentials
        self._lock = threading.Lock()
        self._cache: dict[AuthorizedUser, Credentials] = {}

    def source(self) -> SignInFile:
        """The sign-in to use. A broken one is not skipped, as the next may be another account's."""
        if self._configured:
            step = remedy("Correct the `credentials` setting, or clear it and use {}.", "login")
            source = SignInFile("the `credentials` setting", self._configured.expanduser(), step)
            if not os.path.exists(source.path):
                raise SignInError(f"There is no file at {source}.", step)
            return source
        for source in self._usual_sources():
            if source.exists():
                return source
        raise SignInError(
            "You are not signed in to Google.",
            SIGN_IN_AGAIN,
            remedy(
                "To rehearse on this computer instead, use the local provider: {}",
                "SessionManager",
                provider="local",
            ),
        )

    def token(self) -> str:
        """A token with all the sign-in's scopes and minutes left to live. Never for a runtime."""
        return str(self._credentials().token)

    def signer(self) -> Callable[[requests.PreparedRequest], requests.PreparedRequest]:
        """The `auth` for a request. requests would replace a plain header from ~/.netrc."""
        bearer = self.token()
        logs.hidden.add([bearer])

        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers["Authorization"] = f"Bearer {bearer}"
            return request

        return sign

    def check(self, signed_call: Callable[[], object] | None) -> SignIn:
        """Whether there is a sign-in, and whether Google accepts it for `signed_call`, if given."""
        found = SignIn(found=False, verified=False, source=None, detail="")
        try:
            found = SignIn(True, False, str(self.source()), "Google was not asked.")
            if signed_call is None:
                return found
            signed_call()
        except ColabPersistError as error:
            return replace(found, detail=str(error))
        return as_tried(found, None)

    def fingerprint(self) -> str | None:
        """The same for every sign-in to one Google account. `None` if Google does not say which."""
        try:
            # It came straight from Google's token service, so its signature has nothing to add.
            claims = self._credentials().id_token.split(".")[1]
            subject = json.loads(base64.urlsafe_b64decode(claims + "=="))["sub"]
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
        return hashlib.sha256(str(subject).encode()).hexdigest()[:16]

    def forget_token(self) -> None:
        """Make the next `token` ask Google again."""
        self._cache = {}

    def narrowed_token(self, scopes: Iterable[str]) -> AccessToken:
        """A new token that is good for exactly these scopes, and so fit to hand to a runtime."""
        source, asked = self.source(), sorted(set(scopes))
        if not asked:
            raise ValueError("Name at least one scope: with none, Google grants them all.")
        credentials = _refresh(AuthorizedUser.read(source), source, asked)
        if sorted(credentials.granted_scopes or asked) != asked:
            raise SignInError(
                f"Google would not limit {source} to {', '.join(asked)}.", source.remedy
            )
        expiry = credentials.expiry and credentials.expiry.replace(tzinfo=UTC).timestamp()
        return AccessToken(str(credentials.token), expiry)

    def _credentials(self) -> "Credentials":
        source = self.source()
        user = AuthorizedUser.read(source)
        with self._lock:
            credentials = self._cache.get(user)
            if credentials is None or not credentials.valid:
                credentials = _refresh(user, source)
                self._cache = {user: credentials}
            return credentials

    def _usual_sources(self) -> Iterator[SignInFile]:
        yield SignInFile("colab-persist's sign-in", own_sign_in(self._home))
        yield SignInFile("the Colab CLI's sign-in", colab_cli_sign_in())
        yield KeyringEntry("the Colab CLI's sign-in", colab_cli_sign_in())
        yield SignInFile("Application Default Credentials", default_credentials())


def _refresh(
    user: AuthorizedUser, source: SignInFile, scopes: list[str] | None = None
) -> "Credentials":
    # Imported late, because google-auth would slow down %load_ext.
    from google.auth.exceptions import GoogleAuthError, RefreshError
    from google.auth.transport.requests import Request
    from google.oauth2.credentials import Credentials

    credentials = Credentials(None, scopes=scopes, **asdict(user))
    # Raised below, outside the handler: google-auth's errors carry whole requests and replies.
    failure: ColabPersistError = ProviderError(
        "Google's sign-in service gave no usable answer. Check your connection and try again."
    )
    try:
        with requests.Session() as http:
            credentials.refresh(functools.partial(Request(http), timeout=TOKEN_TIMEOUT))
        return credentials
    except RefreshError as error:
        if not error.retryable and (reason := _rejection(error)):
            failure = SignInError(f"Google rejected {source}: {reason}.", source.remedy)
    except (GoogleAuthError, TypeError, ValueError):
        pass  # No connection, or a reply that is not OAuth's, as from a captive portal.
    raise failure


def _rejection(error: Exception) -> str | None:
    """Why Google said no, in our own words. `None` if the reply was not OAuth's."""
    match error.args:
        case (_, {"error": "invalid_grant"}):
            return "it has expired or was revoked"
        case (_, {"error": "invalid_scope" | "restricted_client"}):
            return "it was not granted the access that is needed"
        case (_, {"error": str(code)}) if code.endswith("_client"):
            return "its OAuth client is not accepted"
        case (_, {"error": _}):
            return "the account or its organisation does not allow it"
        case (str(message),) if message.startswith("Reauthentication"):
            return "your organisation wants you to sign in again"
    return None
