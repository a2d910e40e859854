"""Runs stock Jupyter Server as Colab sets it up, on a socket inherited from the stand-in."""

import ctypes
import os
import socket
import sys
import threading

from standin_processes import MARK, end_processes

# Jupyter runs without these, and they would take most of its start time.
sys.modules.update(rfc3987_syntax=None, IPython=None, ipykernel=None, nbconvert=None)

from jupyter_server.serverapp import ServerApp  # noqa: E402
from jupyter_server.services.kernels.kernelmanager import AsyncMappingKernelManager  # noqa: E402
from traitlets.config import Config  # noqa: E402

_PR_SET_CHILD_SUBREAPER = 36


class KernelsInContent(AsyncMappingKernelManager):
    async def start_kernel(self, *, path=None, **options):
        return await super().start_kernel(path=path or "content", **options)


class InheritedSocketApp(ServerApp):
    def _find_http_port(self):
        self._listener = socket.socket(fileno=int(sys.argv[1]))
        self._listener.setblocking(False)
        self._listener.set_inheritable(False)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = self._listener.getsockname()[1]

    def _bind_http_server(self):
        self.http_server.add_socket(self._listener)


def power_off_when_orphaned():
    """The stand-in holds our stdin open, so even a killed test run leaves no process behind."""
    os.read(0, 1)
    end_processes(os.environ[MARK], os.getpid())
    os._exit(0)


def main():
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    threading.Thread(target=power_off_when_orphaned, daemon=True).start()
    config = Config()
    config.ServerApp.update(
        allow_root=True,
        ip="127.0.0.1",
        kernel_manager_class=KernelsInContent,
        log_level="WARN",
        root_dir=os.getcwd(),
        tornado_settings={"ws_ping_interval": 0},
    )
    config.IdentityProvider.token = os.environ.pop("JUPYTER_TOKEN")
    config.ContentsManager.allow_hidden = True
    config.FileContentsManager.delete_to_trash = False
    config.ZMQChannelsWebsocketConnection.iopub_data_rate_limit = 1e10
    config.KernelSpecManager.ensure_native_kernel = False
    config.KernelRestarter.time_to_dead = 0.5
    config.KernelManager.transport = "ipc"  # VMs side by side would race for TCP ports.
    application = InheritedSocketApp.instance(config=config)
    application.initialize([], find_extensions=False)
    application.start()


if __name__ == "__main__":
    main()
