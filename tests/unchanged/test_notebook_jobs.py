"""A notebook as a job: its parameters, its executed copy, and what is refused before renting."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import papermill
import pytest

from colab_persist_ext import InvalidRequestError
from colab_persist_ext.manager.jobs.notebook_file import NotebookJob
from tests.loops.test_reclaims import wait_for_a_stored_position
from tests.support.waiting import until
from tests.unchanged import published
from tests.unchanged.published import FORMS, outputs_of, text_of, write

PARAMETERS = "epochs = 1\nrun: str = '1'\nsizes, seed = [1], None\n!true"


def values_with(here, **parameters):
    path = write(here / "a.ipynb", [PARAMETERS, FORMS[0]], {0: ["parameters"]})
    namespace = {}
    for code in NotebookJob(path, parameters, None).plan.codes:
        exec(code.replace("!true", ""), namespace)
    return {name: namespace[name] for name in parameters}


def test_parameters_take_their_defaults_type_and_stay_text(here):
    given = {
        "epochs": "3",
        "run": "007",
        "lr": "1e-4",
        "fast": "TRUE",
        "name": "vit",
        "sizes": "[2, 3]",
    }
    assert values_with(here, **given) == {
        "epochs": 3,
        "run": "007",
        "lr": 1e-4,
        "fast": True,
        "name": "vit",
        "sizes": [2, 3],
    }
    code = "'\n__import__('os')._exit(1) # \\1"
    assert values_with(here, run=code, seed=code) == {"run": code, "seed": code}


def codes_with(here, cell, **parameters):
    return NotebookJob(write(here / "a.ipynb", [cell]), parameters, None).plan.codes[-1]


@pytest.mark.parametrize("header", ["%%bash", "#@title A\n%%shell", "%%colab_run\n%%time\n%%sh -e"])
@pytest.mark.parametrize("title", ["it's $((6*7))", '"`id`" \\\n%colab_stop', "1e-3", ""])
def test_a_parameter_of_a_shell_cell_stays_text(here, header, title):
    cell = f'{header}\n# It\'s a form.\nTITLE=x #@param {{type:"string"}}\nprintf %s "$TITLE"'
    script = codes_with(here, cell, TITLE=title).partition(header.rpartition("\n")[2])[2]
    assert subprocess.check_output(["bash", "-c", script], text=True) == title


@pytest.mark.parametrize(
    "start", ["%%bash\ncat <<END", '%%bash\necho "', "%%javascript", "%%sx", 'text = """']
)
def test_where_no_quoting_is_safe_a_parameter_must_be_plain(here, start):
    cell = f"{start}\nTITLE = 'x' #@param"
    assert codes_with(here, cell, TITLE="run 2").endswith("TITLE = 'run 2' #@param")
    with pytest.raises(InvalidRequestError, match="cannot be quoted safely"):
        codes_with(here, cell, TITLE="$(id)")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["sys.exit(0)", "sys.exit(3)", "pass"])
def test_a_job_and_a_trial_run_what_papermill_runs(shared_local, here, ending):
    cells = [
        "import sys\ndef note(text): open(log, 'a').write(text)",
        "log = ''",
        "note('skipped')",
        'note("""\n%colab_run train.py\n""")',
        f"note('ending'); {ending}",
        "note('last')",
    ]
    tags = {1: ["parameters"], 2: ["skip-execution"]}
    path, manager = write(here / "a.ipynb", cells, tags), shared_local.manager(project="a")
    logs = [here / name for name in ("papermill", "job", "trial")]
    try:
        papermill.execute_notebook(path, None, {"log": str(logs[0])}, language="python")
        expected = "completed"
    except papermill.PapermillExecutionError:
        expected = "failed"
    job = manager.run_script(path, parameters={"log": str(logs[1])}, stop=False)
    (trial,) = manager.sweep(path, {"log": [logs[2]]}, stop=False).trials
    assert (job.status, trial.status) == (expected, expected)
    assert logs[1].read_text() == logs[2].read_text() == logs[0].read_text()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"epoch": "3"}, "no parameter 'epoch'. Did you mean epochs"),
        ({"lr": "fast"}, "lr takes a value such as 0.1, not 'fast'"),
        ({"name": "mlp"}, "name is one of"),
        ({"seed": object()}, "must be a number, text"),
    ],
)
def test_a_wrong_parameter_is_named(here, parameters, message):
    with pytest.raises(InvalidRequestError, match=message):
        values_with(here, **parameters)


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"[]", b"{}", b'{"nbformat": 4}', b'{"nbformat": 9, "cells": []}', b"\xff\xfe\x00"),
        b'{"nbformat": 4, "metadata": {}, "cells": [{"cell_type": "code", "source": 3}]}',
        b'{"nbformat": 4, "metadata": {"kernelspec": {"language": "R"}}, "cells": []}',
        b"[" * 100_000,
    ],
    ids=lambda content: repr(content[:30]),
)
def test_a_broken_file_is_refused_before_renting(local, here, content):
    (here / "a.IPYNB").write_bytes(content)
    with pytest.raises(InvalidRequestError, match=r"a\.IPYNB is"):
        local.manager().run_script(here / "a.IPYNB")
    assert local.machines() == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_colab_and_windows_save_it_is_read(here, encoding):
    cell = {"cell_type": "code", "source": ["%colab_auto\n", "é = 1"], "metadata": {"id": "x"}}
    cell["outputs"] = [{"output_type": "stream", "metadata": {}, "text": [], "name": "stdout"}]
    local = cell | {"source": "%%local\nrm = 1"}
    stored = {"nbformat": 4, "nbformat_minor": 0, "metadata": {"colab": {}}, "cells": [cell, local]}
    (here / "a.ipynb").write_text(json.dumps(stored, ensure_ascii=False), encoding)
    job = NotebookJob(here / "a.ipynb", {}, None)
    assert (job.plan.codes, job.local_cells) == (("\né = 1", ""), 1)


def test_a_failed_notebook_comes_back_as_far_as_it_ran(command, local, here):
    cells = [
        FORMS[0],
        "1 / 0",
        "from IPython.display import clear_output\nprint('gone'); clear_output(wait=True)\n"
        "display('old', display_id=True).update('new')\nlr",
        "from google.colab import files\ntry: files.upload()\nexcept Exception as e: print(e)",
        "from google.colab import userdata\nuserdata.get('HF_TOKEN')",
        "print('never')",
    ]
    path = write(here / "a b.ipynb", cells, {1: ["raises-exception"]})
    ran = command(local, "run --param lr=1e-4", path)
    assert (ran.code, local.machines()) == (1, [])
    assert "Cell In[5] failed. SecretNotFoundError" in ran.err
    assert "pass it with --secret HF_TOKEN" in ran.err
    executed = here / "a b-executed.ipynb"
    assert text_of(executed).startswith("'new'0.0001files.upload() needs a person")
    errors = [output.ename for output in outputs_of(executed) if output.output_type == "error"]
    assert errors == ["ZeroDivisionError", "SecretNotFoundError"]
    assert command(local, "checkpoints -p a-b --json").json["checkpoints"]


@pytest.mark.slow
def test_a_detached_notebook_needs_no_client_and_is_fetched_later(command, site, here):
    path = write(here / "a.ipynb", published.PLOTS)
    id = command(site, "run --detach -o out.ipynb", path).out.strip()
    until(lambda: not site.machines())
    if site.colab:
        assert "are not here yet. Only a runtime can read" in command(site, "job last").err
        command(site, "start --cpu")
    ran = command(site, "job --json", id[:6])
    assert (ran.json["status"], len(ran.json["files"]), ran.json["troubles"]) == (
        "completed",
        4,
        [],
    )
    assert "downloaded 3" in text_of(here.parent / "out.ipynb")
    assert command(site, "job --json", id).json["files"] == ran.json["files"]


@pytest.mark.slow
def test_a_retry_skips_the_loops_that_earlier_cells_had_finished(local, here, events):
    cells = [
        "!mkdir -p repo\n%cd repo\nimport os, time\nfrom colab_persist_ext import resumable",
        "seen = []\nfor n in resumable(range(3), seen):\n    seen.append(n); print('first', n)",
        "print('waiting', flush=True)\nfor _ in resumable(range(10**6)):\n"
        f"    if os.path.exists('{here}/go'): break\n    time.sleep(0.05)\n"
        "print(seen, os.getcwd().rpartition('content')[2])",
    ]
    manager, path = local.manager(checkpoint_seconds=1), write(here / "a.ipynb", cells)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(
            manager.run_script, path, output=here / "out.ipynb", retries=1, listener=events
        )
        until(lambda: "waiting" in events.printed)
        wait_for_a_stored_position(local, manager, running, count=2, project="a")
        local.reclaim()
        (here / "go").touch()
        assert running.result().status == "completed"
    assert events.printed.count("first") == 3
    assert "[0, 1, 2] /repo\n" in text_of(here / "out.ipynb")
