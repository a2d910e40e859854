"""The client on conda-forge's Python for Windows, under Wine, against the stand-in.

Run with `pytest -m wine`. It needs `wine` and `micromamba` on the PATH. The MCP server is left out,
since Wine 8 cannot load pydantic's compiled core.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.checkpoints.trees import contents, write
from tests.support.environments import CACHE, install, unavailable, uv

pytestmark = [pytest.mark.wine, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[1]
FITTING = {name: name.encode() for name in ["ok.txt", "A.txt", "Sub/x", "数" * 81]}
MISFITS = ["a.txt", "ab:c", "aux.py", "dot.", "link", "q?.txt", "sub"]
MAKE_FILES = f"""
import os
for name in {[*FITTING, "a.txt", "ab:c", "aux.py", "dot.", "q?.txt", "sub/y"]}:
    os.makedirs(os.path.dirname('out/' + name), exist_ok=True)
    with open('out/' + name, 'w') as file:
        file.write(name)
os.symlink('ok.txt', 'out/link')
"""
SESSION = f"""
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in [
    "%load_ext colab_persist_ext",
    "given = 20",
    "%%colab_run --gpu T4 --source project -i given\\nimport model; answer = model.f(given)",
    "%%colab_run\\n" + {MAKE_FILES!r},
    r"%colab_put project\\data\\big.bin",
    "%colab_get out got",
    "%colab_get out got",
    "%colab_get out/q?.txt renamed.txt",
    "%colab_stop",
    "%%colab_run -o answer\\nimport os; print(*map(os.path.exists, ['big.bin', 'data']))",
    "print('answer', answer)",
]:
    shell.run_cell(cell).raise_error()
print("refused:", shell.run_cell("%colab_get out/q?.txt").error_in_exec)
"""


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


@pytest.fixture(scope="module")
def python():
    """The folder of a Python for Windows, with our dependencies."""
    for program in ("wine", "micromamba"):
        if not shutil.which(program):
            unavailable(f"needs {program}")
    folder = CACHE / "windows"
    if not (folder / "python.exe").exists():
        platform = "--platform", "win-64", "--override-channels", "-c", "conda-forge"
        install("micromamba", "create", "-y", "-p", folder, *platform, "python=3.11")
    target = "--target", folder / "Lib" / "site-packages", "--python-version", "3.11"
    wheels = "--python-platform", "windows", "--only-binary", ":all:"
    # Debian's Wine 8 cannot load later releases of cryptography.
    uv("pip", "install", *target, *wheels, "-r", ROOT / "pyproject.toml", "cryptography<43")
    return folder / "python.exe"


@pytest.fixture
def environment(cloud, sandbox):
    paths = {name: on_windows(cloud.settings[name]) for name in ("home", "credentials")}
    return cloud.environment(**paths) | {
        "PYTHONPATH": f"{on_windows(sandbox)};{on_windows(ROOT)}",
        "PYTHONIOENCODING": "utf-8",
        "LC_ALL": "C.UTF-8",
        "WINEPREFIX": str(CACHE / "wine-prefix"),
        "WINEDEBUG": "-all",
    }


def test_a_short_session(python, environment, cloud, tmp_path):
    def run(*arguments):
        options = {"env": environment, "cwd": tmp_path, "capture_output": True, "input": ""}
        done = subprocess.run(["wine", python, *arguments], encoding="utf-8", **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def command(*arguments):
        return run("-m", "colab_persist_ext", *arguments)

    project = {"model.py": "def f(x): return x + 22", "data/big.bin": "", "job.py": "print('ran')"}
    write(tmp_path / "project", project | {".gitignore": "data\\\r\n".encode("utf-16")})
    write(tmp_path, {"session.py": SESSION})
    shown = run("session.py")
    assert "answer 42" in shown
    assert "True False" in shown
    assert "refused: This disk does not allow the name 'q?.txt'" in shown
    assert all(f" {name} (" in shown for name in MISFITS if name != "link")
    assert "private files: link." in shown
    assert "a.txt (the same name as A.txt), ab:c (a name that it does not allow)" in shown
    assert contents(tmp_path / "got") == FITTING
    assert (tmp_path / "renamed.txt").read_text() == "q?.txt"

    shown = command("restore", "--to", "restored")
    assert all(f"out/{name} (" in shown for name in MISFITS)
    assert contents(tmp_path / "restored" / "out") == FITTING

    assert "ran" in command("run", r"project\job.py")
    assert json.loads(command("status", "--json"))["runtimes"] == []
    assert not cloud.machines()

    store = "--store", on_windows(cloud.colab.drive.folder / "colab-persist")
    assert "out/q?.txt (" in command("restore", "--to", "synced", *store)
    assert contents(tmp_path / "synced" / "out") == FITTING
    write(tmp_path / "synced", {"new.txt": ""})
    assert "still in checkpoint" in command("save", "--from", "synced", *store)
