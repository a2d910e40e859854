"""Other tests prove something only if the stand-in is as unforgiving as Colab."""

import errno
import json
import uuid
import zipfile

import pytest
import requests
import websocket

from colab_persist_ext.providers.colab import ColabProvider
from colab_persist_ext.providers.hardware import Hardware
from tests.providers.kernel import Kernel
from tests.standin import ColabStandIn
from tests.standin.faults import Faults
from tests.support.waiting import until

PRELUDE = """
import os, subprocess, sys, time
from pathlib import Path
from google.colab import drive

root = os.getcwd() + "/drive"
mine = Path(root, "MyDrive")

def mounted():
    in_table = f"{root} fuse.drive" in open("/proc/mounts").read()
    return os.path.ismount(root), in_table, os.path.isdir(mine)

def in_child(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    print((done.stdout + done.stderr).strip().rpartition("\\n")[2])
"""
FLUSH = "in_child('from google.colab import drive; drive.flush_and_unmount()')"


class Rental:
    def __init__(self, colab, home):
        self.colab = colab
        self.provider = ColabProvider(home, colab.credentials, colab.url)
        self.machine = self.provider.allocate(str(uuid.uuid4()), Hardware("L4"), 30)
        self.vm = colab.vms[-1]
        self.kernel = Kernel(self.machine)
        self.run = self.kernel.run
        assert self.run(PRELUDE) == ""

    def mount(self):
        self.provider.authorize_drive(self.machine.endpoint)
        return self.run("drive.mount(root)")

    def request(self, method, path, **options):
        headers = {**self.machine.headers, **options.pop("headers", {})}
        return requests.request(method, self.machine.url + path, headers=headers, **options)


@pytest.fixture(scope="module")
def shared_rental(tmp_path_factory):
    with ColabStandIn() as colab:
        yield Rental(colab, tmp_path_factory.mktemp("home"))


@pytest.fixture
def rental(shared_rental):
    yield shared_rental
    Faults.__init__(shared_rental.colab.faults)
    shared_rental.colab.drive.full = False
    shared_rental.vm.mount.detach()


def test_a_vm_has_colabs_packages_and_the_guard_but_not_this_package(rental, sandbox):
    versions = "import IPython, ipykernel; print(IPython.__version__, ipykernel.__version__)"
    assert rental.run(versions) == "7.34.0 6.17.1"
    assert rental.run("import colab_persist_ext").startswith("ModuleNotFoundError")
    guard = rental.run("print(sys.modules['sitecustomize'].__file__)")
    assert guard == str(sandbox / "sitecustomize.py")


def test_a_post_needs_the_xsrf_token_of_its_route(provider, control_plane):
    vm = control_plane.add_unmanaged_vm()
    url = f"{control_plane.url}/tun/m/unassign/{vm.endpoint}?authuser=0"
    assert requests.post(url).status_code == 401
    bearer = {"Authorization": f"Bearer {provider.account.token()}"}
    assert requests.post(url, headers=bearer).status_code == 403
    assert control_plane.vms == [vm]


def test_the_listing_can_omit_a_vm_once(provider, control_plane):
    control_plane.add_unmanaged_vm()
    control_plane.faults.listing_omissions = 1
    assert [len(provider.machines()) for _ in range(2)] == [0, 1]
    assert control_plane.allocations == 0


def test_the_proxy_checks_tokens_sizes_and_subprotocols(rental):
    rental.colab.faults.token_lifetime = 0
    (expired,) = rental.provider.machines()
    assert rental.request("GET", "/api", headers=expired.headers).status_code == 404
    rental.colab.faults.body_limit = 100
    model = {"type": "file", "format": "text", "content": "x" * 100}
    assert rental.request("PUT", "/api/contents/content/big", json=model).status_code == 400
    with pytest.raises(websocket.WebSocketBadStatusException, match="404"):
        rental.kernel.connect(subprotocols=["v1.kernel.websocket.jupyter.org"])


def test_the_proxy_passes_ranges_and_reports_resources(rental):
    (rental.vm.content / "digits").write_text("0123456789")
    part = rental.request("GET", "/files/content/digits", headers={"Range": "bytes=2-4"})
    assert (part.status_code, part.text) == (206, "234")
    resources = json.loads(rental.request("GET", "/api/colab/resources").text.partition("\n")[2])
    assert [gpu["name"] for gpu in resources["gpus"]] == ["L4"]


@pytest.mark.parametrize("replay", [True, False])
def test_output_during_a_dropped_connection_is_replayed_or_lost(rental, replay):
    gate = rental.vm.content / f"gate-{replay}"
    rental.colab.faults.latency = 0.02
    rental.kernel.start(f"while not os.path.exists('{gate}'): time.sleep(0.01)\nprint('missed')")
    until(rental.vm.busy)
    rental.vm.drop_websockets(replay)
    until(lambda: rental.vm.kernels()[0]["connections"] == 0)
    gate.touch()
    until(lambda: not rental.vm.busy())

    rental.kernel.connect()
    rental.kernel.start("print('seen')")
    messages = map(json.loads, iter(rental.kernel.socket.recv, None))
    first = next(message for message in messages if message["msg_type"] == "stream")
    assert first["content"]["text"].strip() == ("missed" if replay else "seen")


def test_a_mount_needs_a_client_and_may_fail_at_first(rental):
    rental.provider.authorize_drive(rental.machine.endpoint)
    unanswered = rental.run("drive.mount(root, timeout_ms=1)", answer=False)
    rental.colab.faults.mount_failures = 1
    assert unanswered == rental.mount() == "ValueError: mount failed"
    assert rental.run("print(*mounted())") == "False False False"
    assert rental.mount().startswith("Mounted at")
    assert rental.run("print(*mounted())") == "True True True"


def test_only_a_flush_that_succeeds_reaches_drive(rental):
    stored = rental.colab.drive.folder / "folder" / "file"
    rental.mount()
    rental.run("(mine / 'folder').mkdir(); (mine / 'folder/file').write_text('kept')")
    rental.colab.faults.flush_failing = True
    assert rental.run(FLUSH) == "ValueError: flush_and_unmount failed"
    assert not stored.exists()
    rental.colab.faults.flush_failing = False
    assert rental.run(f"{FLUSH}; print(*mounted())") == "False False False"
    assert stored.read_text() == "kept"

    rental.mount()
    rental.run(f"import shutil; shutil.rmtree(mine / 'folder'); {FLUSH}")
    assert not stored.parent.exists()
    assert "nothing to flush" in rental.run(FLUSH)


def test_a_dead_mount_stays_in_the_table_and_loses_what_was_pending(rental):
    rental.mount()
    rental.run("(mine / 'pending').touch()")
    rental.vm.mount.die()
    assert rental.run("print(*mounted())") == "False True False"
    for code in ("mine.stat()", "os.listdir(root)", 'in_child(f\'open("{mine}/new", "w")\')'):
        assert f"[Errno {errno.ENOTCONN}]" in rental.run(code)
    assert rental.run(FLUSH) == "ValueError: flush_and_unmount failed"
    rental.mount()
    assert rental.run("print(*mounted(), (mine / 'pending').exists())") == "True True True False"


def test_a_full_drive_can_be_read_but_not_written(rental):
    rental.mount()
    rental.run("(mine / 'old').write_text('old')")
    rental.colab.drive.full = True
    assert rental.run("print((mine / 'old').read_text())") == "old"
    assert f"[Errno {errno.ENOSPC}]" in rental.run("(mine / 'new').write_text('new')")
    assert rental.run(FLUSH) == "ValueError: flush_and_unmount failed"


def test_the_next_vm_has_what_was_flushed_and_nothing_else(colab, tmp_path):
    wheel = tmp_path / "extra-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("extra.py", "")
        archive.writestr("extra-1.dist-info/METADATA", "Name: extra\nVersion: 1")
        archive.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("extra-1.dist-info/RECORD", "")
    first = Rental(colab, tmp_path)
    first.run(f"subprocess.run(['pip', 'install', '{wheel}'])")
    assert first.run("import extra; print(extra.__file__)").startswith(str(first.vm.disk))
    assert first.run("drive.mount(root)") == "ValueError: mount failed"  # No credentials yet.
    first.mount()
    first.run(f"(mine / 'flushed').touch(); {FLUSH}; drive.mount(root); (mine / 'lost').touch()")
    assert [path.name for path in first.vm.mount.pending()] == ["lost"]
    first.vm.reclaim()
    assert first.request("GET", "/api").status_code == 404

    second = Rental(colab, tmp_path)
    second.mount()
    assert second.run("print(os.listdir(mine))") == "['flushed']"
    assert second.run("import extra").startswith("ModuleNotFoundError")
