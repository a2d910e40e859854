"""Serves a manager that is already in use, such as a notebook kernel's, over HTTP on loopback."""

import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import uvicorn
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.mcp_server.server import Server

_HOST = "127.0.0.1"


class HttpServer:
    """Clients connect to `url`, with the text of `token_file` as their bearer token."""

    def __init__(self, manager: SessionManager, roots: Sequence[Path]) -> None:
        tools, token = Server(manager, roots), secrets.token_urlsafe(32)
        self.token_file = _keep_private(manager.home_path / "mcp", token)
        listening = socket.create_server((_HOST, 0))
        port = listening.getsockname()[1]
        self.url = f"http://{_HOST}:{port}/mcp"
        hosts = [f"{_HOST}:{port}", f"localhost:{port}"]
        app = tools.streamable_http_app(
            transport_security=TransportSecuritySettings(
                allowed_hosts=hosts, allowed_origins=[f"http://{host}" for host in hosts]
            )
        )
        self._server = uvicorn.Server(
            uvicorn.Config(
                _require_token(app, token),
                loop="asyncio",
                ws="none",
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=1,
            )
        )
        self._thread = threading.Thread(target=self._server.run, args=([listening],), daemon=True)
        self._thread.start()
        while not self._server.started:
            if not self._thread.is_alive():
                listening.close()
                self.token_file.unlink()
                raise ColabPersistError("The MCP server did not start. Use colab-persist mcp.")
            time.sleep(0.01)

    def stop(self) -> None:
        """Close the port and void the token. Runtimes and jobs go on."""
        self._server.should_exit = True
        self._thread.join()
        self.token_file.unlink(missing_ok=True)


def serve(manager: SessionManager, roots: Sequence[Path]) -> HttpServer:
    """Serve in a background thread. With no `roots`, the working directory is the only one."""
    return HttpServer(manager, roots)


def _keep_private(folder: Path, token: str) -> Path:
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        # Only its owner can read it.
        descriptor, name = tempfile.mkstemp(prefix="token-", dir=folder)
        with os.fdopen(descriptor, "w") as file:
            file.write(token)
    except OSError as error:
        raise ColabPersistError(
            f"Cannot keep a token in {folder}: {error.strerror}. Set another home."
        ) from None
    return Path(name)


def _require_token(app: ASGIApp, token: str) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _bears(Headers(scope=scope), token):
            await app(scope, receive, send)
        else:
            refusal = PlainTextResponse(
                "Send the token from the file that %colab_mcp names, as a bearer token.",
                status_code=401,
                headers={"WWW-Authenticate": "Bearer"},
            )
            await refusal(scope, receive, send)

    return guarded


def _bears(headers: Headers, token: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), token.encode())
