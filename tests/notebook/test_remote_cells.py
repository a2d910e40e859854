"""A remote cell as its user sees it, on this Python's packages and on Colab's."""

import re

import pytest

from tests.standin import ColabStandIn
from tests.standin.switches import WITH_WIDGETS
from tests.support.notebook import open_notebook
from tests.support.sites import Site

SECRET = "hf_s3cr3t-t0ken-value"


@pytest.fixture(scope="module", params=["local", "cloud"])
def place(request, sandbox, tmp_path_factory):
    home = tmp_path_factory.mktemp("cells") / "home"
    if request.param == "local":
        with Site(home) as site:
            yield site
    else:
        with ColabStandIn(proxy=WITH_WIDGETS) as colab, Site(home, colab) as site:
            yield site


@pytest.fixture(scope="module")
def notebook(place):
    with open_notebook(place, place.home.parent, {"HF_TOKEN": SECRET}) as opened:
        opened.check("%%colab_run --gpu t4\npass")
        yield opened


def remote(code, options=""):
    return f"%%colab_run {options}\n{code}"


def stored(cell):
    """What a notebook keeps, less what differs between any two runs or library versions."""
    kept = []
    for output in cell.outputs:
        if output.output_type == "stream":
            kept.append((output.name, output.text.replace("\r\n", "\n")))
        elif output.output_type == "error":
            kept.append(("error", output.ename, output.evalue))
        else:
            data = {k: "image" if k == "image/png" else v for k, v in output.data.items()}
            kept.append((output.output_type, data))
    return cell.reply["status"], kept


CORPUS = {
    "result": "6 * 7",
    "no result": "6 * 7;",
    "streams": "import sys\nfor s in [sys.stdout, sys.stderr] * 2: print(1, file=s, flush=True)",
    "unicode": "print('naïve 日本語 🙂\\rover')",
    "no expansion": "x = 1\nprint('$x {x} $$ {{}}')",
    "order": "print('a'); display({'b': 1}); print('c'); 'd'",
    "html": "from IPython.display import HTML\nHTML('<b>bold</b>')",
    "update": "handle = display('old', display_id=True)\nprint('between')\nhandle.update('new')",
    "clear": "from IPython.display import clear_output\nprint('a'); clear_output(); print('b')",
    "clear later": "from IPython.display import clear_output\nprint('a'); clear_output(True); 1",
    "shell": "!echo from a shell",
    "cell magic": "%%html\n<i>x</i>",
    "await": "import asyncio\nawait asyncio.sleep(0, 'awaited')",
    "error": "print('before')\n{}['key']",
    "own error": "class Odd(Exception): pass\nraise Odd('very')",
    "plot": "import matplotlib.pyplot as plt\nplt.figure(figsize=(2, 1)); plt.plot([1]);",
    "frame": "import pandas as pd\npd.DataFrame({'a': [1, 2], 'b': [0.5, 1.5]})",
    "fork": (
        "import multiprocessing as mp\n"
        "p = mp.get_context('fork').Process(target=print, args=('kid',)); p.start(); p.join()"
    ),
}


@pytest.mark.parametrize("code", CORPUS.values(), ids=CORPUS)
def test_a_notebook_stores_the_same_as_for_a_local_cell(notebook, code):
    assert stored(notebook.run(remote(code))) == stored(notebook.run(code))


def test_output_arrives_while_the_cell_runs(notebook, place):
    def let_it_finish(cell):
        if "waiting" in cell.text:
            (place.workspace() / "go").touch()

    code = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    assert notebook.check(remote(code), on_output=let_it_finish).text == "waiting\n"


def test_an_exception_shows_the_remote_traceback_and_none_of_ours(notebook):
    cell = notebook.run(remote("def inner():\n    return 1 / 0\ninner()"))
    assert (cell.reply["ename"], cell.reply["evalue"]) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / 0" in cell.text
    assert "colab_persist_ext" not in cell.text


def test_a_name_that_exists_only_here_suggests_sending_it(notebook):
    notebook.check("only_here = 1")
    assert "Send it with -i only_here" in notebook.run(remote("only_here")).text
    assert "-i" not in notebook.run(remote("nowhere_at_all")).text.splitlines()[-1]


def test_help_opens_in_the_pager(notebook):
    (page,) = notebook.check(remote("len?")).reply["payload"]
    assert "Return the number of items" in page["data"]["text/plain"]


def test_an_interrupt_stops_the_remote_code_and_keeps_its_variables(notebook):
    def interrupt(cell):
        if cell.messages[-1]["content"].get("text") == "looping\n":
            notebook.kernel.interrupt_kernel()

    code = "import time\nkept = 'yes'\nprint('looping')\nwhile True: time.sleep(0.01)"
    cell = notebook.run(remote(code), on_output=interrupt)
    assert cell.text.startswith("looping\n")
    assert "time.sleep(0.01)" in cell.text
    assert notebook.check(remote("print(kept)")).text == "yes\n"


@pytest.mark.parametrize("wait", ["while True: pass", "await __import__('asyncio').sleep(600)"])
def test_a_timeout_stops_the_remote_code_and_keeps_its_variables(notebook, wait):
    cell = notebook.run(remote(f"timed = {wait!r}\n{wait}", "--timeout 1"))
    assert "\nCellTimeoutError: The cell was interrupted after 1 s." in cell.text
    assert notebook.check(remote("print(timed)")).text == f"{wait}\n"


def test_a_crashed_kernel_fails_its_cell_and_the_next_one_works(notebook):
    cell = notebook.run(remote("open('left', 'w').close()\nimport os; os._exit(1)", "-p crash"))
    assert cell.reply["ename"] == "KernelCrashedError"
    assert "True" in notebook.check(remote("import os; os.path.exists('left')", "-p crash")).text


@pytest.mark.parametrize("stream", ["closed", "object()", "None"])
def test_a_cell_that_breaks_its_streams_still_ends(notebook, stream):
    code = f"import sys\nwith open('/dev/null', 'w') as closed: sys.stdout = sys.stderr = {stream}"
    notebook.run(remote(code))
    assert notebook.check(remote("print('heard')")).text == "heard\n"


def test_cells_run_in_the_workspace_and_know_their_places(notebook, place):
    names = "COLAB_WORKSPACE COLAB_OUTPUT_DIR COLAB_DATASET_CACHE HF_HOME COLAB_DATASET_ROOT"
    code = f"import os; print(os.getcwd(), *map(os.environ.get, {names.split()}))"
    cwd, workspace, outputs, *elsewhere = notebook.check(remote(code)).text.split()
    assert cwd == workspace == str(place.workspace())
    assert outputs == f"{workspace}/outputs"
    assert [path for path in elsewhere if path.startswith(("None", workspace))] == []
    alias = "import colab_persist.datasets as old, colab_persist_ext.datasets as new"
    assert notebook.check(remote(f"{alias}; old.ShardCache is new.ShardCache")).text == "True\n"


def test_other_hardware_is_refused_naming_the_switch(notebook):
    assert "%colab_switch --gpu A100" in notebook.run(remote("1", "--gpu A100")).text


def test_input_is_asked_for_here(notebook):
    cell = notebook.check(remote("print('Hi', input('Name? '))"), answers={"Name? ": "you"})
    assert cell.text == "Hi you\n"
    assert notebook.run(remote("input()")).reply["ename"] == "EOFError"


@pytest.mark.slow
def test_output_that_jupyter_drops_still_arrives_whole(notebook):
    cell = notebook.check(remote("for n in range(100_000): print(n, flush=n % 10 == 0)"))
    assert cell.text == "".join(f"{n}\n" for n in range(100_000))


def test_variables_travel_with_their_types(notebook):
    notebook.check(
        "import numpy as np, pandas as pd\n"
        "grid = np.arange(1_500_000.).reshape(3, -1)\n"
        "frame = pd.DataFrame({'t': pd.date_range('2026', periods=2, tz='Asia/Tokyo', unit='us'),\n"
        "                      'c': pd.Categorical(['a', 'b'])})\n"
        "class Scale:\n    def __call__(self, x): return double(x)\n"
        "def double(x): return np.multiply(x, 2)\n"
        "scale = Scale()"
    )
    code = "twice, same = scale(grid), frame\ndef there(x): return x + 1"
    notebook.check(remote(code, "-i grid,frame -i scale -o twice,same,there"))
    check = "print(*same.dtypes, same.to_dict() == frame.to_dict(), (twice == 2 * grid).all())"
    assert notebook.check(check).text == "datetime64[us, Asia/Tokyo] category True True\n"
    assert notebook.check("there(1)").text == "2\n"
    assert (
        "defined no 'absent', so nothing was fetched"
        in notebook.run(remote("pass", "-o absent")).text
    )
    unsendable = notebook.run(remote("g = (n for n in [])", "-o g"))
    assert unsendable.reply["ename"] == "TransferError"
    assert "generator" in unsendable.text


def test_secrets_work_there_and_are_seen_nowhere(notebook, place):
    code = (
        "import getpass, os, sys\n"
        "token, typed = os.environ['HF_TOKEN'], getpass.getpass('Key? ')\n"
        "print(len(token), len(typed), typed)\n"
        "print(token[:5], end='', flush=True); print(token[5:])\n"
        "display({'token': token})\n"
        "open('leak.txt', 'w').write(token)\n"
        "raise ValueError(token)"
    )
    cell = notebook.run(remote(code, "--secret HF_TOKEN"), answers={"Key? ": "typed-password"})
    assert cell.text.startswith("21 14 [secret]\n[secret]\n{'token': '[secret]'}\n")
    assert cell.reply["evalue"] == "[secret]"
    assert cell.contents("input_request") == [{"prompt": "Key? ", "password": True}]

    receipt = notebook.check("%colab_save").text
    assert "Left out: leak.txt" in receipt
    assert re.search(r"Variables not saved: .*token.*typed", receipt)
    notebook.check("%colab_restore --to checked")
    (place.workspace() / "leak.txt").unlink()
    folders = [place.home.parent, place.content()]
    for file in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        assert SECRET.encode() not in file.read_bytes(), file
        assert b"typed-password" not in file.read_bytes(), file


def test_remote_widgets_work_in_both_directions(notebook):
    cell = notebook.check(
        remote(
            "import ipywidgets\nslider = ipywidgets.IntSlider(3); label = ipywidgets.Label()\n"
            "slider.observe(lambda c: setattr(label, 'value', f'now {c.new}'), 'value')\n"
            "display(slider); slider.max = 50"
        )
    )
    models = {c["data"]["state"]["_model_name"]: c for c in cell.contents("comm_open")}
    slider = models["IntSliderModel"]
    assert slider["data"]["state"]["_model_module_version"] == "2.0.0"
    view = cell.outputs[0].data["application/vnd.jupyter.widget-view+json"]
    assert view["model_id"] == slider["comm_id"]
    assert {"max": 50} in [content["data"].get("state") for content in cell.contents("comm_msg")]

    caused = notebook.send_to_widget(slider["comm_id"], {"method": "update", "state": {"value": 7}})
    assert {"value": "now 7"} in [c["data"].get("state") for c in caused.contents("comm_msg")]
    assert notebook.check(remote("slider.value")).text == "7\n"
    assert "a widget belongs to its kernel" in notebook.run(remote("pass", "-o slider")).text


def test_a_remote_tqdm_bar_fills(notebook):
    cell = notebook.check(remote("from tqdm.notebook import tqdm\nfor _ in tqdm(range(4)): pass"))
    assert {"value": 4.0} in [content["data"].get("state") for content in cell.contents("comm_msg")]


def test_a_script_is_followed_in_its_cell_and_its_failure_fails_it(notebook, place):
    script = place.home.parent / "my job.py"
    script.write_text("import sys\nprint(sys.argv[1:])\nsys.exit(len(sys.argv) - 1)")
    failed = notebook.run('%colab_run "my job.py" -- --lr "a b"')
    assert failed.reply["ename"] == "CellError"
    assert "['--lr', 'a b']\n" in failed.text
    assert "completed" in notebook.check('%colab_run "my job.py"').text


def test_a_detached_cell_uses_the_kernels_variables(notebook):
    notebook.check(remote("base = 20"))
    started = notebook.check(remote("base += 1; print('got', base)", "--detach"))
    job = re.search(r"%colab_job (\w+) --follow", started.text)[1]
    assert "got 21\n" in notebook.check(f"%colab_job {job} --follow").text
    assert job in notebook.check("%colab_job").text


@pytest.mark.slow
def test_a_stuck_cell_can_be_ended(notebook):
    def give_up(cell):
        if cell.messages[-1]["content"].get("text") in ("stuck\n", "ignored\n"):
            notebook.kernel.interrupt_kernel()

    code = (
        "import time\nprint('stuck')\nwhile True:\n    try: time.sleep(600)\n"
        "    except KeyboardInterrupt: print('ignored')"
    )
    assert notebook.run(remote(code, "-p crash"), give_up).reply["ename"] == "KeyboardInterrupt"
    cancel = re.search(r"%colab_job \w+ --cancel", notebook.run("%colab_stop").text)[0]
    assert "has ended" in notebook.check(cancel).text
    assert notebook.check(remote("'free'", "-p crash")).text.endswith("'free'\n")
