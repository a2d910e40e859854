import secrets
import shutil
import threading

import requests

from tests.standin import proxy, ramdisk, runtime_service
from tests.standin.control_plane import variant_of
from tests.standin.drive import Mount
from tests.standin.server import Server


class VM:
    """One assignment. `fate` becomes "released", "self-released" or "reclaimed"."""

    def __init__(self, colab, folder, accelerator, high_mem, notebook_hash, server):
        kind = "m" if accelerator == "NONE" else f"{variant_of(accelerator)}-{accelerator}"
        self.endpoint = f"{kind.lower()}-{'hm' if high_mem else 's'}-{secrets.token_hex(6)}"
        self.accelerator = accelerator
        self.high_mem = high_mem
        self.notebook_hash = notebook_hash
        self.disk = folder / "disk"
        self.content = self.disk / "content"
        self.mount = Mount(colab.drive, folder)
        self.credentials = set()  # The `authtype`s that were propagated to it.
        self.websockets = set()
        self.pings = 0  # Those of the tunnel.
        self.binary_frames = 0  # Those that clients have sent.
        self.replay_epoch = 0
        self.fate = None
        self.listed = True
        self._folder = folder
        self._network = network = colab.network
        self._destruction = threading.Lock()
        self.url = colab.publish(network.serve(proxy.ROUTES, colab=colab, vm=self))
        self.server = None
        if server:
            if colab.disk_bytes:
                ramdisk.mount(self.disk, colab.disk_bytes)
            address = network.serve(runtime_service.ROUTES, colab=colab, vm=self)
            # It has no real /content either.
            ours = {
                "TBE_RUNTIME_ADDR": address,
                "COLAB_CONTENT_LINKS": str(folder.parent / "links"),
            }
            self.server = Server(folder, ours | colab.vm_environment)

    @property
    def has_drive_credentials(self):
        return "dfs_ephemeral" in self.credentials

    def __repr__(self):
        return f"<VM {self.endpoint} {self.fate or 'live'}>"

    @property
    def log(self):
        """What the Jupyter server and its kernels wrote to their standard streams."""
        return (self._folder / "log").read_text(errors="replace") if self.server else ""

    def kernels(self):
        """Jupyter's own list, fetched past the proxy, its faults and the request log."""
        try:
            return self.server.kernels()
        except requests.RequestException:
            if self.fate:
                return []
            raise

    def busy(self):
        """Whether any kernel is busy, which is all the activity that Colab sees."""
        return any(kernel["execution_state"] == "busy" for kernel in self.kernels())

    def drop_websockets(self, replay=True):
        """Cut every kernel connection. Without `replay`, output until the reconnect is lost."""

        def drop():
            self.replay_epoch += not replay
            for websocket in list(self.websockets):
                websocket.drop()

        self._network.call(drop)

    def deafen_websockets(self, name):
        """The sockets that are open on this session's kernel pass nothing on from now on."""
        (kernel,) = (s["kernel"]["id"] for s in self.server.sessions() if s["path"].endswith(name))
        for websocket in list(self.websockets):
            websocket.is_deaf |= websocket.kernel == kernel

    def reclaim(self):
        """Take the VM away without warning."""
        self.destroy("reclaimed")

    def destroy(self, fate):
        """End every process and wipe the disk. Only then does the VM leave the listing."""
        with self._destruction:
            if self.fate:
                return
            self.fate = fate
            self.drop_websockets()
            if self.server:
                self.server.power_off()
                self.mount.detach()
                ramdisk.unmount(self.disk)
                shutil.rmtree(self.disk, ignore_errors=True)
            self.listed = False
