"""What comes back on a new runtime, besides the variables."""

import hashlib
import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from colab_persist_ext import InvalidRequestError, RemoteError
from tests.support.environments import unavailable
from tests.support.released import check_out, run_released
from tests.support.sites import printed
from tests.support.wheels import build_wheel

BEFORE = """
!mkdir -p repo tools study ../../data/empty ../../sample_data
!echo 'class Net: pass' > repo/nets.py; echo 'LR, NAMES, WHERE = 1, [], __file__' > tools/conf.py
!echo 'def load_ipython_extension(shell): shell.marked = True' > tools/marking.py
!echo rows > ../../data/train.csv; echo theirs > ../../sample_data/a.csv
import logging, os, sys
sys.path.append(os.path.abspath("tools"))
sys.path.insert(0, os.path.abspath("repo"))
import conf, matplotlib, nets, numpy as np, pandas as pd
%load_ext marking
%cd -q study
%env MODE=offline
os.environ["WANDB_API_KEY"] = "abcdef"
model, conf.LR = nets.Net(), 0.5
conf.NAMES.append("a")
matplotlib.rcParams["lines.linewidth"] = 7
np.set_printoptions(precision=2)
pd.set_option("display.max_rows", 7)
logging.basicConfig(filename="run.log", filemode="w", level=20, format="%(message)s", force=True)
logging.info("one")
"""
AFTER = """
logging.info("two")
found = {
    "model": type(model).__name__,
    "directory": os.path.basename(os.getcwd()),
    "environment": (os.environ["MODE"], "WANDB_API_KEY" in os.environ),
    "module": (conf.LR, conf.NAMES, os.path.exists(conf.WHERE)),
    "options": (matplotlib.rcParams["lines.linewidth"], str(np.ones(1) / 3)),
    "pandas": (pd.get_option("display.max_rows"), pd.get_option("display.max_columns")),
    "extension": get_ipython().marked,
    "log": [line for line in open("run.log").read().split() if line in ("one", "two")],
    "content": (open("../../../data/train.csv").read(), sorted(os.listdir("../../../data"))),
    "samples": os.path.exists("../../../sample_data/a.csv"),
}
"""


@pytest.mark.slow
def test_the_session_comes_back_whole_and_on_its_hardware(site, events):
    manager = site.manager()
    manager.run_cell(BEFORE, hardware="T4", stop=True, listener=events)
    assert "Variables not saved: $WANDB_API_KEY (it looks like a secret)." in events.told

    assert manager.run_cell(AFTER, outputs=["found"], listener=events).variables["found"] == {
        "model": "Net",
        "directory": "study",
        "environment": ("offline", False),
        "module": (0.5, ["a"], True),
        "options": (7, "[0.33]"),
        "pandas": (7, 20),
        "extension": True,
        "log": ["one", "two"],
        "content": ("rows\n", ["empty", "train.csv"]),
        "samples": False,
    }
    assert "was last used on T4, so it gets that" in events.told
    assert "Back under /content: data." in events.told

    manager.restore(replace=True, listener=events)
    assert "Not rolled back" not in events.told
    assert manager.granted().accelerator == "T4"


def test_the_accelerator_setting_beats_the_last_hardware(world):
    world.manager().run_cell("pass", hardware="cpu", stop=True)
    assert world.manager().start().accelerator == "CPU"
    world.manager().stop()
    assert world.manager(accelerator="L4").start().accelerator == "L4"


def test_files_elsewhere_follow_changes_and_never_overwrite(world, events):
    manager, write = world.manager(), "(workspace / '../../{}').write_text('{}')".format
    manager.run_cell(f"{write('a', 'one')}; {write('gone', '')}")
    manager.save()
    manager.run_cell("(workspace / '../../gone').unlink()", stop=True)
    manager.run_cell(write("a", "two"), project="other")
    manager.run_cell("pass", listener=events)
    content = world.live[0].layout.content
    assert ((content / "a").read_text(), (content / "gone").exists()) == ("two", False)
    assert "has other files under /content at a." in events.told


@pytest.mark.slow
def test_setup_cells_run_first_and_a_failing_one_blocks_nothing(local, tmp_path, events):
    manager = local.manager()
    manager.setup("# Tools\nmade = 'old'")
    manager.setup(f"open({str(tmp_path / 'needed')!r}, 'x')")
    crash = f"import os\nif os.path.exists({str(tmp_path / 'crash')!r}): os._exit(1)"
    manager.setup(crash)
    tools = "# Tools\nimport sys\nsys.modules['made'] = type(sys)('made')\n!touch $TMPDIR/ran"
    assert len(manager.setup(tools, listener=events)) == 3
    assert "Replaced it." in events.told
    with pytest.raises(RemoteError):
        manager.setup("1 / 0")
    manager.run_cell("import made as mine", stop=True)

    (tmp_path / "crash").touch()
    manager.run_cell("print(mine.__name__)", listener=events)
    assert events.printed == "made\n"
    assert "failed (FileExistsError" in events.told
    assert "failed (the kernel died)" in events.told
    assert manager.setup(crash, remove=True)[0].code == tools
    with pytest.raises(InvalidRequestError, match="no such setup cell"):
        manager.setup(crash, remove=True)

    manager.stop()
    (tmp_path / "job.py").write_text(
        "import os; print(os.path.exists(os.environ['TMPDIR'] + '/ran'))"
    )
    assert manager.run_script(tmp_path / "job.py").log_tail == "True\n"


@pytest.mark.slow
def test_packages_come_back_from_where_they_came_with_no_credential(cloud, tmp_path, events):
    for name in ("indexed", "extra", "linked"):
        (tmp_path / name).mkdir()
        build_wheel(tmp_path / name, name)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{index.server_port}/"
        cloud.colab.vm_environment = {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "0",
            "PIP_INDEX_URL": (tmp_path / "none").as_uri(),
        }
        manager = cloud.manager()
        manager.start()
        manager.put(tmp_path / "linked", "wheels")
        manager.run_cell("!pip install -q --index-url {url} indexed\ndel url", inputs={"url": url})
        manager.run_cell(f"%pip install -q --extra-index-url={url} extra")
        manager.run_cell("!pip install -q -f wheels linked", stop=True)
        manager.run_cell("import indexed, extra, linked", listener=events)
        index.shutdown()
    assert "Installed again: extra, indexed, linked." in events.told
    state = cloud.content() / "colab-persist/projects/default/state"
    assert [f for f in state.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()] == []


def private_apt(folder, repository):
    """The variables with which the real apt manages an empty system in `folder`."""
    for path in (
        "etc/apt/preferences.d",
        "var/lib/dpkg",
        "var/log/apt",
        "var/cache/apt",
        "var/lib/apt",
    ):
        (folder / path).mkdir(parents=True)
    (folder / "var/lib/dpkg/status").touch()
    (folder / "etc/apt/sources.list").write_text(f"deb [trusted=yes] file:{repository} ./\n")
    options = f'"--root={folder}"; "--log={folder}/dpkg.log"; "--force-not-root";'
    (folder / "apt.conf").write_text(f'Dir "{folder}/"; DPkg::Options {{ {options} }};\n')
    return {"APT_CONFIG": str(folder / "apt.conf")}


@pytest.mark.slow
def test_what_apt_installed_is_installed_again(cloud, tmp_path, events):
    if not shutil.which("apt-get"):
        unavailable("needs apt")
    listed = []
    for name in ("kept", "removed"):
        (tmp_path / name / "DEBIAN").mkdir(parents=True)
        control = (
            f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: a\n"
        )
        (tmp_path / name / "DEBIAN/control").write_text(control)
        (tmp_path / name / f"{name}.txt").touch()
        subprocess.run(["dpkg-deb", "--build", name], cwd=tmp_path, check=True)
        data = (tmp_path / f"{name}.deb").read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        listed.append(f"{control}Filename: {name}.deb\nSize: {len(data)}\nSHA256: {digest}\n")
    (tmp_path / "Packages").write_text("\n".join(listed))

    manager, cloud.colab.vm_environment = cloud.manager(), private_apt(tmp_path / "one", tmp_path)
    code = "!apt-get -qq update; apt-get -qq install kept removed && apt-get -qq remove removed"
    print(printed(manager, code, stop=True))
    cloud.colab.vm_environment = private_apt(tmp_path / "two", tmp_path)
    manager.run_cell("pass", listener=events)
    assert "Installed again: kept." in events.told
    assert [file.name for file in (tmp_path / "two").glob("*.txt")] == ["kept.txt"]


@pytest.mark.slow
def test_the_first_release_refuses_newer_variables_and_leaves_them_whole(local, tmp_path):
    with local.manager() as manager:
        manager.run_cell("kept = 1", stop=True)
    code = """
try:
    manager.run_cell("kept = 2")
except released.NewerFormatError as error:
    print(error)
manager.stop()
"""
    assert "Upgrade colab-persist-ext" in run_released(check_out(tmp_path / "old"), local, code)
    assert printed(local.manager(), "print(kept)") == "1\n"
