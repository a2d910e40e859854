"""The process behind a local runtime: a stock Jupyter server that can also release itself."""

import ctypes
import os
import secrets
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import pybase64
from jupyter_server.serverapp import ServerApp
from jupyter_server.services.contents.filemanager import AsyncFileContentsManager
from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager
from jupyter_server.services.kernels.connection.channels import ZMQChannelsWebsocketConnection
from tornado.web import RequestHandler
from traitlets.config import Config

from colab_persist_ext.base.processes import ProcessId
from colab_persist_ext.providers.local.disk import Disk

_PR_SET_CHILD_SUBREAPER = 36


class NoDelayConnection(ZMQChannelsWebsocketConnection):
    """Without TCP_NODELAY, the several small replies to each cell wait 40 ms for an ACK."""

    def connect(self) -> Any:
        self.websocket_handler.set_nodelay(True)
        return super().connect()


class _FastWrites(AsyncFileContentsManager):
    """The stock upload spends most of its time on base64 and on syncing a disposable disk."""

    async def _save_file(self, os_path: str, content: str, format: str) -> None:
        data = (
            pybase64.b64decode(content, validate=True) if format == "base64" else content.encode()
        )
        with self.perm_to_403(os_path):
            Path(os_path).write_bytes(data)


class FastContents(AsyncLargeFileManager, _FastWrites):  # type: ignore[misc]
    """The order of the bases matters: the first passes an upload's first chunk to the next."""


class UnassignHandler(RequestHandler):
    """The route by which a Colab VM gives itself back. The secret is in its path."""

    def initialize(self, disk: Disk) -> None:
        self._disk = disk

    def check_xsrf_cookie(self) -> None:
        pass

    async def post(self) -> None:
        await self.finish()
        self._disk.destroy()
        os._exit(0)


def serve(disk: Disk) -> None:
    record = disk.read_record()
    assert record is not None
    if sys.platform == "linux":
        # Daemons that user code starts stay our descendants, where a release finds them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    config = Config()
    config.IdentityProvider.token = record.token
    config.KernelRestarter.time_to_dead = 1.5
    config.ContentsManager.allow_hidden = True
    config.ZMQChannelsWebsocketConnection.iopub_data_rate_limit = 1e10  # As on Colab.
    config.ServerApp.update(
        ip="127.0.0.1",
        port=_free_port(),
        root_dir=str(disk.root),
        allow_root=True,
        terminals_enabled=False,
        log_level="WARN",
        contents_manager_class=FastContents,
        kernel_websocket_connection_class=NoDelayConnection,
    )
    app = ServerApp.instance(config=config)
    app.initialize(argv=[], find_extensions=False)
    route = f"/{secrets.token_hex(16)}"
    app.web_app.add_handlers(".*", [(f"{route}/unassign", UnassignHandler, {"disk": disk})])

    def announce() -> None:
        os.environ["TBE_RUNTIME_ADDR"] = f"127.0.0.1:{app.port}{route}"
        disk.write_record(replace(record, port=app.port, process=ProcessId.of(os.getpid())))

    app.io_loop.add_callback(announce)
    app.io_loop.start()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
