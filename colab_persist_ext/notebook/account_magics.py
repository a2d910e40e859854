"""The magics that sign in to Google, and that serve agents over MCP."""

import getpass
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from IPython.core.magic import magics_class

from colab_persist_ext.errors import InvalidRequestError, SignInError
from colab_persist_ext.notebook.base import ManagerMagics, magic
from colab_persist_ext.notebook.view import CellView
from colab_persist_ext.presentation import flags, style
from colab_persist_ext.presentation.flags import switch

if TYPE_CHECKING:
    from colab_persist_ext.mcp_server.http import HttpServer


@magics_class
class AccountMagics(ManagerMagics):
    _server: "HttpServer | None" = None

    @magic(flags.LOGIN)
    def colab_login(self, options: Namespace, view: CellView) -> None:
        """Sign in to Google: open the link that appears, and paste back the code."""
        self.manager.login(
            show=lambda line: print(line, flush=True),
            ask=lambda prompt: getpass.getpass(prompt),
            client_file=options.client_file,
        )
        if (sign_in := self.manager.sign_in()).found:
            if not sign_in.verified:
                raise SignInError(sign_in.detail)
            view.say(f"Using {sign_in.source}. {sign_in.detail}", style.GOOD)

    @magic(flags.MCP, switch("--stop", "stop serving"))
    def colab_mcp(self, options: Namespace, view: CellView) -> None:
        """Serve this notebook's manager to agents, over HTTP on loopback."""
        from colab_persist_ext.mcp_server.http import serve

        roots = [Path(root).expanduser().resolve() for root in options.root or ["."]]
        if missing := [root for root in roots if not root.is_dir()]:
            raise InvalidRequestError(f"{missing[0]} is not a folder. Give --root a folder.")
        if self._server and (options.stop or options.root):
            self._server.stop()
            self._server = None
        if options.stop:
            view.say("The MCP server is not running.")
            return
        self._server = self._server or serve(self.manager, roots)
        view.say(
            f"Serving MCP at {self._server.url}\nIts bearer token is in {self._server.token_file}"
        )
