"""A VM's Jupyter server, and with it every process on that VM."""

import os
import secrets
import socket
import subprocess
from pathlib import Path

import requests

from tests.standin.guest.standin_processes import MARK, end_processes
from tests.standin.image import image, install_drivefs, install_layer
from tests.support.environments import ONE_THREAD


class Server:
    def __init__(self, folder, variables):
        self._folder = folder
        disk = folder / "disk"
        for name in ("content", "root", "tmp"):
            (disk / name).mkdir(parents=True)
        python = install_layer(disk / "usr" / "local")
        install_drivefs(disk, variables["TBE_RUNTIME_ADDR"])
        token = secrets.token_hex()
        self.headers = {"Authorization": f"token {token}"}
        environment = {
            MARK: str(folder),
            "CLOUDSDK_CONFIG": str(disk / "content" / ".config"),
            "HOME": str(disk / "root"),
            "JUPYTER_RUNTIME_DIR": str(folder),  # Short enough for the paths of Unix sockets.
            "JUPYTER_TOKEN": token,
            "LANG": "C.UTF-8",
            "MPLCONFIGDIR": str(image() / "matplotlib"),  # Its font cache takes seconds to build.
            "PATH": os.pathsep.join([str(python.parent), os.defpath]),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_INDEX": "1",
            "PYTHONPATH": _loopback_guard(),
            "TMPDIR": str(disk / "tmp"),
            **ONE_THREAD,
            **variables,
        }
        # The port is open before the server starts, so early requests wait instead of failing.
        with socket.create_server(("127.0.0.1", 0)) as port, open(folder / "log", "wb") as log:
            self.address = "{}:{}".format(*port.getsockname())
            self._process = subprocess.Popen(
                [python, "-m", "standin_jupyter", str(port.fileno())],
                cwd=disk,
                env=environment,
                pass_fds=[port.fileno()],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kernels(self):
        reply = requests.get(f"http://{self.address}/api/kernels", headers=self.headers, timeout=60)
        reply.raise_for_status()
        return reply.json()

    def sessions(self):
        url = f"http://{self.address}/api/sessions"
        return requests.get(url, headers=self.headers, timeout=60).json()

    def lose_kernels(self):
        """What a restart of the server does to its clients."""
        url = f"http://{self.address}/api/sessions"
        for session in self.sessions():
            requests.delete(f"{url}/{session['id']}", headers=self.headers, timeout=60)

    def power_off(self):
        end_processes(str(self._folder), self._process.pid)
        self._process.communicate()


def _loopback_guard():
    """The entries of our PYTHONPATH that hold the guard. Others could expose this package."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(entry for entry in entries if Path(entry, "sitecustomize.py").exists())
