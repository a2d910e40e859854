"""Ordinary cells on a kernel that behaves like Colab's, with and without a notebook attached."""

import os

import pytest

from colab_persist_ext import CellTimeoutError, RemoteError
from colab_persist_ext.events import Output
from tests.standin.switches import PLAINEST, ProxyFaults
from tests.support.notebook import open_notebook
from tests.support.sites import detached, printed

SECRETS = """
from google.colab import errors, userdata
for name in ("GIVEN", "HF_TOKEN"):
    try:
        print(len(userdata.get(name)))
    except errors.Error as error:
        print(type(error).__name__)
"""
PRELUDE = """
import os, subprocess
from google.colab import drive, output
content = os.path.dirname(os.path.dirname(os.environ["COLAB_WORKSPACE"]))
os.chdir(os.environ["COLAB_WORKSPACE"])
"""


@pytest.fixture
def manager(shared_cloud):
    with shared_cloud.manager() as manager:
        manager.run_cell(PRELUDE)
        yield manager
    ProxyFaults.__init__(shared_cloud.colab.faults, **PLAINEST)


@pytest.fixture
def colab(shared_cloud):
    return shared_cloud.colab


@pytest.mark.parametrize("run", [printed, detached])
def test_colabs_requests_are_answered_with_no_notebook(manager, run, monkeypatch):
    monkeypatch.setenv("GIVEN", "twelve chars")
    assert run(manager, SECRETS, secrets=["GIVEN"]) == "12\nSecretNotFoundError\n"
    code = "drive.mount(content + '/drive'); print(os.path.isdir(content + '/drive/MyDrive'))"
    assert run(manager, code).endswith("True\n")
    code = "try: output.eval_js('1')\nexcept errors.Error as error: print(error)"
    assert "needs Colab's own web page" in run(manager, code)


def test_a_directory_on_drive_works_after_every_remount(manager, colab, events):
    manager.run_cell("os.makedirs(content + '/drive/MyDrive/x')\n%cd {content}/drive/MyDrive/x")
    for name in "ab":
        manager.run_cell(f"!touch {name}")
        manager.save()
    assert printed(manager, "!ls").split() == ["a", "b"]
    assert printed(manager, "%cd -q ..\nprint(os.listdir('x').count('a'))\n%cd -q x") == "1\n"

    manager.save()
    for file in [*(colab.drive.folder / "x").iterdir(), colab.drive.folder / "x"]:
        file.rmdir() if file.is_dir() else file.unlink()
    shown = printed(manager, "print(os.getcwd() == os.environ['COLAB_WORKSPACE'])")
    assert "Cannot return to" in shown
    assert "True" in shown.split()


@pytest.mark.slow
def test_a_second_mount_point_shares_our_mount(manager, colab, shared_cloud):
    write = "open(content + '/{}/MyDrive/{}', 'w').close()".format
    manager.run_cell(write("drive", "before"))
    manager.run_cell(f"drive.mount(content + '/gdrive')\n{write('gdrive', 'after')}")
    manager.run_cell("drive.mount(content + '/drive', force_remount=True)")
    manager.save()
    manager.run_cell(write("gdrive", "later"))
    detached(manager, f"drive.flush_and_unmount()\n{write('gdrive', 'last')}")
    with pytest.raises(RemoteError, match="Drive cannot be put at"):
        manager.run_cell("drive.mount(content + '/workspaces')")
    assert manager.stop().runtime_cleanup == "verified"
    assert {"before", "after", "later", "last"} <= set(os.listdir(colab.drive.folder))
    assert (
        printed(manager, PRELUDE + "print(os.path.exists('../../gdrive/MyDrive/last'))") == "True\n"
    )


@pytest.mark.parametrize(
    "code",
    [
        "!sleep 30",
        "for _ in range(5):\n    !sleep 30",
        "found = %sx sleep 30\nimport time; time.sleep(30)",
        "import time\ntry: time.sleep(30)\nexcept KeyboardInterrupt: pass",
    ],
)
def test_a_cell_past_its_timeout_has_timed_out(manager, code):
    with pytest.raises(CellTimeoutError, match=r"interrupted after 0.5 s"):
        manager.run_cell(code, timeout=0.5)
    assert manager.status().runtimes[0].work == ()


def test_a_command_still_sees_its_callers_variables(manager):
    code = "def f(word):\n    !echo {word}\n    got = %sx echo $word\n    print(got)\nf('local')"
    assert printed(manager, code).split() == ["local", "['local']"]


def test_only_tagged_output_is_cleared(manager, shared_cloud, tmp_path):
    code = """%%colab_run
print("first")
names = %sx echo hidden
with output.use_tags("passing"):
    print("gone")
with output.use_tags("lasting"):
    print("stays")
output.clear(output_tags="passing")
print(names)
"""
    with open_notebook(shared_cloud, tmp_path) as notebook:
        assert notebook.check(code).text == "first\nstays\n['hidden']\n"
        assert notebook.check("%%colab_run\nprint(1); output.clear(); print(2)").text == "2\n"
        assert "It has the" in notebook.check("%colab_restart").text


@pytest.mark.parametrize("run", [printed, detached])
def test_output_of_child_processes_and_c_code_is_shown(manager, run):
    code = """
import ctypes
subprocess.run("echo child; echo problem > /dev/stderr; seq 100000", shell=True)
ctypes.CDLL(None).printf(b"from C\\n");
"""
    shown = run(manager, code).replace("problem\n", "")
    assert shown.endswith("99999\n100000\nfrom C\n")


@pytest.mark.parametrize("fault", ["merge_output", "strip_metadata"])
def test_output_comes_once_whatever_the_proxy_does_to_it(manager, colab, fault, events):
    colab.faults.set_proxy({fault: True})
    code = """
for n in range(60):
    print(n, flush=True)
display("shown")
__import__("warnings").simplefilter("ignore", DeprecationWarning)
if not (child := os.fork()):
    print("forked", flush=True)
    os._exit(0)
os.waitpid(child, 0); __import__("time").sleep(0.3)
"""
    manager.run_cell(code, listener=events)
    assert events.printed.split() == [*map(str, range(60)), "forked"]
    assert [output.kind for output in events.of(Output)].count("display_data") == 1


@pytest.mark.parametrize("status", [404, 405])
def test_files_travel_without_the_raw_route(shared_cloud, colab, status, tmp_path, manager):
    colab.faults.files_route, colab.faults.body_limit = status, 30 << 20
    with shared_cloud.manager() as newcomer:
        code = "open('f', 'w').write('x'); big = bytes(range(256)) * 70_000"
        assert (
            newcomer.run_cell(code, outputs=["big"]).variables["big"] == bytes(range(256)) * 70_000
        )
        newcomer.run_cell("del big")
        newcomer.get("f", tmp_path / "f")
        assert newcomer.status().runtimes[0].state == "running"
    assert (tmp_path / "f").read_text() == "x"
    assert list((colab.vm.content / "colab-persist" / "blobs").iterdir()) == []


def test_a_mount_may_take_a_moment_to_go(manager, colab):
    colab.faults.unmount_lag = 1
    assert manager.save()[0].durability == "drive_flush_confirmed"
