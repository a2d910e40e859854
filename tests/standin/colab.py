import contextlib
import itertools
import json
import math
import shutil
import tempfile
from pathlib import Path

import psutil

from tests.standin import control_plane, keep_alive, oauth, public_api, ramdisk
from tests.standin.drive import Drive
from tests.standin.image import image
from tests.standin.line import Line
from tests.standin.switches import PLAINEST, ProxyFaults
from tests.standin.tokens import Tokens
from tests.standin.vm import VM
from tests.standin.web import Network


class ColabStandIn:
    """One Google account. Without `servers`, its VMs are only entries in the listing.

    With `line`, clients reach it over a `Line`, which can be slow or go dead. `proxy` has the
    switches of the VMs' proxy that are on. By default it carries as little as Colab's may.
    """

    def __init__(self, servers=True, line=False, proxy=PLAINEST):
        if servers:
            image()
        self.servers = servers
        self.faults = ProxyFaults(**proxy)
        self.eligible = ["T4", "L4", "G4", "A100", "H100", "V5E1", "V6E1"]
        self.balance = 100.0
        self.hourly_rate = 1.5  # Of each VM.
        self.vm_environment = {}  # Variables for the VMs that start from now on.
        # Gets each `Request`, and each frame for a kernel. The message waits until it returns.
        self.on_message = None

        self.requests = []
        self.exchanges = []
        self.all_vms = []
        self.late_vms = {}
        self.opened_links = set()
        self.strangers = set()  # The tokens of another Google account, which has no VMs.
        self.access_tokens = Tokens("access")
        self.codes = Tokens("code")
        self.proxy_tokens = Tokens("proxy")
        self.refresh_tokens = Tokens("refresh")
        self.xsrf_tokens = Tokens("xsrf")

        self._root = Path(tempfile.mkdtemp(prefix="colab-")).resolve()
        self._disk_bytes = None
        self._numbers = itertools.count(1)
        self.drive = Drive(self._root)
        self.network = Network()
        self.line = Line(self.network) if line else None
        routes = control_plane.ROUTES + keep_alive.ROUTES + public_api.ROUTES + oauth.ROUTES
        self.url = self.publish(self.network.serve(routes, colab=self))
        self.credentials = self.write_credentials(self._root / "credentials.json")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def vms(self):
        """The live VMs, oldest first."""
        return [vm for vm in self.all_vms if vm.listed]

    @property
    def vm(self):
        """The one live VM."""
        assert len(self.vms) == 1, f"expected one live VM, found {self.vms}"
        return self.vms[0]

    @property
    def allocations(self):
        """How many VMs clients have ever been granted."""
        return sum(vm.notebook_hash is not None for vm in self.all_vms)

    @property
    def secrets(self):
        """Every credential handed out so far, for tests that look for leaks."""
        kinds = (self.access_tokens, self.proxy_tokens, self.refresh_tokens, self.xsrf_tokens)
        return [oauth.CLIENT["client_secret"], *(token for kind in kinds for token in kind.issued)]

    @property
    def disk_bytes(self):
        """The size of the disks of the VMs that start from now on. They can really be filled."""
        return self._disk_bytes

    @disk_bytes.setter
    def disk_bytes(self, size):
        if size:
            ramdisk.require(self._root / "trial-disk")
        self._disk_bytes = size

    def publish(self, address):
        """The URL by which clients reach one of our ports."""
        return f"http://{self.line.lead_to(address) if self.line else address}"

    def write_credentials(self, path, scopes=oauth.SCOPES, stranger=False):
        """Sign in once more, and leave an authorized-user file at `path`."""
        user = {
            "type": "authorized_user",
            "refresh_token": self.refresh_tokens.issue(scopes, math.inf),
            "token_uri": f"{self.url}/oauth/token",
            **oauth.CLIENT,
        }
        if stranger:
            self.strangers.add(user["refresh_token"])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(user))
        return path

    def write_client_file(self, path):
        """Leave at `path` the file of an OAuth client, as the Cloud console hands it out."""
        urls = {"auth_uri": f"{self.url}/oauth/authorize", "token_uri": f"{self.url}/oauth/token"}
        path.write_text(json.dumps({"installed": oauth.CLIENT | urls}))
        return path

    def add_vm(self, accelerator, high_mem, notebook_hash, server=True):
        folder = self._root / f"vm{next(self._numbers)}"
        vm = VM(self, folder, accelerator, high_mem, notebook_hash, server and self.servers)
        self.all_vms.append(vm)
        return vm

    def add_unmanaged_vm(self, accelerator="T4", server=True):
        """Start a VM as the account's owner would in a browser."""
        return self.add_vm(accelerator, False, None, server)

    def deliver_late_vms(self):
        """Let the VMs appear whose assign reply was lost."""
        while self.late_vms:
            notebook_hash, hardware = self.late_vms.popitem()
            self.add_vm(*hardware, notebook_hash)

    def expire_tokens(self):
        """End every proxy token and access token now, whatever its holder believes."""
        self.proxy_tokens.expire_all()
        self.access_tokens.expire_all()

    def close(self):
        self.faults.assign_reply_lost = True  # A client that is still running starts no more VMs.
        for process in psutil.process_iter():  # The watchers that clients left for our VMs.
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                *_, module, home = process.cmdline()
                is_watcher = module == "colab_persist_ext.watcher"
                if (
                    is_watcher
                    and f'"{self.url}"'.encode() in Path(home, "ledger.sqlite").read_bytes()
                ):
                    process.kill()
        self.network.call(lambda: None)
        for vm in self.all_vms:
            vm.reclaim()
        if self.line:
            self.line.close()
        self.network.close()
        for disk in self._root.glob("vm*/disk"):  # Of a VM that failed to start.
            ramdisk.unmount(disk)
        shutil.rmtree(self._root, ignore_errors=True)
