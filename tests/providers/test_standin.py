"""Other tests prove something only if the stand-in is as unforgiving as Colab."""

import errno
import json
import os
import subprocess
import time
from pathlib import Path

import pytest
import requests
import websocket

from tests.providers.rental import FLUSH, Rental, write_wheel
from tests.standin import ColabStandIn
from tests.support.waiting import until

NOT_CONNECTED = f"[Errno {errno.ENOTCONN}]"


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
    wheel = write_wheel(tmp_path, "extra", "1")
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


def test_a_second_mount_kills_the_first_also_for_those_who_come_by_a_link(rental):
    rental.mount()
    rental.run("(mine / 'pending').touch(); os.symlink(mine, 'shortcut')")
    assert rental.run("drive.mount('gdrive')") == "Mounted at gdrive"
    assert rental.run("print(*mounted(), os.path.exists('gdrive/MyDrive/pending'))") == (
        "False True False False"
    )
    assert NOT_CONNECTED in rental.run("os.listdir('shortcut')")
    assert rental.run("os.remove('shortcut'); drive.mount(root)").startswith("Mounted at")
    assert NOT_CONNECTED in rental.run("os.listdir('gdrive')")


@pytest.mark.parametrize("end", ["drive.flush_and_unmount()", "pass"])
def test_a_directory_or_file_that_was_open_on_a_mount_never_recovers(rental, end):
    rental.mount()
    rental.run("os.chdir(mine); log = open('log', 'w')")
    assert rental.run(f"{end}; drive.mount(root, force_remount=True)").startswith("Mounted at")
    for call in ("os.getcwd()", "os.listdir()", "open('new', 'w')", "os.chdir('..')"):
        assert NOT_CONNECTED in rental.run(f"try: {call}\nexcept OSError as error: print(error)")
    assert os.strerror(errno.ENOTCONN) in rental.run("!ls")
    assert rental.run("os.chdir(mine); open('new', 'w').close()\n!ls new") == "new"
    assert NOT_CONNECTED in rental.run("log.write('late'); log.close()")


def test_the_flush_is_a_program_and_the_mount_may_outlast_it(rental):
    flags = ["--push_changes_and_quit", "--single_process", "--timeout_sec=60"]
    flush = [rental.vm.disk / "opt/google/drive/drive", *flags]
    rental.mount()
    rental.colab.faults.unmount_lag = 1
    assert subprocess.run(flush, env={}).returncode == 0
    assert rental.run("print(*mounted())") == "False True False"
    until(lambda: rental.run("print(*mounted())") == "False False False")
    assert subprocess.run(flush, env={}).returncode == 1


def test_the_file_routes_can_be_as_narrow_as_the_official_clients_use(rental):
    rental.colab.faults.files_route = 403
    rental.colab.faults.strict_uploads = True
    route, model = "/api/contents/content/up", {"type": "file", "format": "text", "content": "x"}
    assert rental.request("PUT", route, json=model).status_code == 400
    model |= {"name": "up", "path": "content/up", "chunk": 1}
    assert rental.request("PUT", route, json=model).ok
    assert rental.request("GET", "/files/content/up").status_code == 403
    assert rental.request("GET", route).json()["content"] == "x"


def test_the_proxy_can_merge_output_and_strip_metadata(rental):
    code = """
kernel = get_ipython().kernel
for n in range(50):
    content, parent = {"name": "stdout", "text": f"{n} "}, kernel.get_parent()
    kernel.session.send(kernel.iopub_socket, "stream", content, parent, metadata={"n": n})
"""
    rental.colab.faults.merge_output = True
    merged = rental.sent(code, "stream")
    numbers = [[*map(int, message["content"]["text"].split())] for message in merged]
    assert len(merged) < 50
    assert [n for group in numbers for n in group] == list(range(50))
    assert [message["metadata"] for message in merged] == [{"n": group[0]} for group in numbers]
    rental.colab.faults.strip_metadata = True
    assert not any(message["metadata"] for message in rental.sent(code, "stream"))
    assert rental.mount().startswith("Mounted at")


def test_a_held_grant_makes_its_vm_after_the_client_has_gone(provider, control_plane):
    control_plane.faults.grant_held = True
    query = f"authuser=0&nbh={'n' * 44}&variant=DEFAULT&accelerator=NONE"
    url = f"{control_plane.url}/tun/m/assign?{query}"
    headers = {"Authorization": f"Bearer {provider.account.token()}"}
    offer = json.loads(requests.get(url, headers=headers).text.partition("\n")[2])
    with pytest.raises(requests.ReadTimeout):
        requests.post(url, headers=headers | {"X-Goog-Colab-Token": offer["token"]}, timeout=0.2)
    assert control_plane.vms == []
    control_plane.faults.grant_held = False
    until(lambda: control_plane.vms)


def test_a_line_can_be_slow_go_dead_and_be_down():
    with ColabStandIn(servers=False, line=True) as colab, requests.Session() as session:
        url = f"{colab.url}/tun/m/assignments"
        colab.line.rate, began = 1_000_000, time.monotonic()
        assert session.get(url, data=bytes(500_000)).status_code == 401
        assert time.monotonic() - began > 0.45
        colab.line.go_dead()
        with pytest.raises(requests.ReadTimeout):
            session.get(url, timeout=0.3)
        assert session.get(url).status_code == 401
        colab.line.down = True
        with pytest.raises(requests.ConnectionError, match="refused"):
            requests.get(url)
        colab.line.down = False
        assert requests.get(url).status_code == 401


def test_a_small_disk_fills_up_and_goes_with_its_vm(tmp_path):
    with ColabStandIn(line=True) as colab:
        colab.disk_bytes = 8 * 2**20
        rental = Rental(colab, tmp_path)
        assert f"[Errno {errno.ENOSPC}]" in rental.run("Path('big').write_bytes(bytes(2**24))")
    assert str(rental.vm.disk) not in Path("/proc/mounts").read_text()
