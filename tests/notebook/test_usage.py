"""What the magics do before, and without, any runtime."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from colab_persist_ext.notebook.arguments import split
from tests.support.notebook import open_notebook

LAZY = json.loads(
    (Path(__file__).parents[2] / "jupyter-config" / "ipython_kernel_config.json").read_text()
)["MagicsManager"]["lazy_magics"]


@pytest.fixture(scope="module")
def notebook(shared_local, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "train.py").write_text("pass")
    with open_notebook(shared_local, folder) as opened:
        opened.check("import threading; x = 1; lock = threading.Lock()")
        yield opened


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%%colab_run --gpu L5\n1", "Unknown hardware 'L5'. Choose from T4, L4, G4, A100, H100."),
        ("%%colab_run --tpu L4\n1", "Choose from v5e1, v6e1."),
        ("%%colab_run --gpu T4 --cpu\n1", "not allowed with argument --gpu"),
        ("%%colab_run --gpus T4\n1", "Did you mean --gpu?"),
        ("%%colab_run -p ../x\n1", "Use 1 to 64 letters, digits, _ and -."),
        ("%%colab_run -r 'a b'\n1", "'a b' is not a runtime name"),
        ("%%colab_run --timeout 0\n1", "above zero"),
        ("%%colab_run --timeout nan\n1", "above zero"),
        ("%%colab_run --timeout soon\n1", "invalid float value: 'soon'"),
        ("%%colab_run -i x,nope\n1", "no variable 'nope'"),
        ("%%colab_run -o a.b\n1", "'a.b' is not a variable's name"),
        ("%%colab_run --detach -o x\n1", "takes no -o"),
        ("%%colab_run --retries 2 --detach -i In\n1", "cannot send variables again"),
        ("%%colab_run -i a, b\n1", "'b' belongs to no option. Join names without spaces"),
        ("%colab_run train.py --epochs 3", "--epochs 3. A script's own go after --"),
        ("%%colab_run --source nowhere\n1", "is not a folder"),
        ("%%colab_run --secret NOT_SET\n1", "no environment variable NOT_SET"),
        ("%%colab_run --secret hf_abc123\n1", "no environment variable by that name"),
        ("%colab_run", "Name a script"),
        ("%colab_run missing.py", "no script at"),
        ("%colab_run -i x train.py", "takes no -i or -o"),
        ("%colab_start -p 'a b'", "not a project name"),
        ("%colab_switch", "Name the hardware"),
        ("%colab_save -m 'oops", "never closed"),
        ("%colab_restore abc", "no checkpoints"),
        ("%colab_restore --to out --replace", "--replace rolls back a workspace"),
        ("%colab_put nothing.txt", "There is nothing at"),
        ("%colab_get ../../etc/passwd", "not inside the workspace"),
        ("%colab_job --follow", "Name the job"),
        ("%colab_job abc", "no job 'abc'"),
        ("%colab_plan absent.json", "absent.json"),
    ],
)
def test_bad_usage_fails_in_one_line_and_allocates_nothing(notebook, shared_local, code, message):
    cell = notebook.run(code)
    assert not cell.ok
    (line,) = cell.text.splitlines()
    assert line.startswith("UsageError: ")
    assert message in line
    assert not (shared_local.home / "runtimes").exists()


def test_a_variable_that_cannot_travel_is_refused_before_allocation(notebook, shared_local):
    cell = notebook.run("%%colab_run -i lock\n1")
    assert cell.reply["ename"] == "TransferError"
    assert "lock" in cell.text
    assert not (shared_local.home / "runtimes").exists()


def test_a_mistyped_provider_is_an_error_and_never_colab(notebook):
    notebook.check("%config SessionManager.provider = 'locl'")
    assert (
        "Unknown provider 'locl'. Choose from colab, colab-api, local."
        in notebook.run("%colab_start").text
    )
    notebook.check("%config SessionManager.provider = 'local'")


def test_calls_that_need_a_runtime_do_not_start_one(notebook):
    assert "is not running. Start it with %colab_start" in notebook.run("%colab_save").text
    assert notebook.check("%colab_stop").text == "Runtime 'default' is not running.\n"


def test_every_magic_is_lazy_and_explains_itself(notebook):
    found = "print(sorted(m for m in get_ipython().magics_manager.magics['line'] if 'colab' in m))"
    assert notebook.check(found).text == f"{sorted(LAZY)}\n"
    for name in LAZY:
        (page,) = notebook.check(f"%{name}?").reply["payload"]
        assert f"usage: %{name}" in page["data"]["text/plain"].replace("%%", "%")


def test_loading_imports_nothing_slow():
    code = (
        "import sys, IPython; IPython.InteractiveShell.instance().run_line_magic('load_ext', "
        "'colab_persist_ext'); print([m for m in ('colab_persist_ext.notebook', 'mcp', "
        "'google.auth', 'jupyter_server') if m in sys.modules])"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert loaded == "['colab_persist_ext.notebook']\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('-m "two  words"', ["-m", "two  words"]),
        ("--message='it is \"so\"'", ['--message=it is "so"']),
        (r"--to C:\Users\O'Brien\new", ["--to", r"C:\Users\O'Brien\new"]),
        ('--to "C:\\My Files\\" -p a', ["--to", "C:\\My Files\\", "-p", "a"]),
        (r"\\server\share\$Recycle", [r"\\server\share\$Recycle"]),
        ("-m 'costs $name {name}'", ["-m", "costs $name {name}"]),
        ("--to $name {name}/x", ["--to", "a b", "a b/x"]),
        ("--gpu L4  # it's a comment", ["--gpu", "L4"]),
        ('-m "fix #3" a#b ""', ["-m", "fix #3", "a#b", ""]),
    ],
)
def test_values_arrive_as_they_were_typed(line, words):
    assert split(line, {"name": "a b"}) == words
