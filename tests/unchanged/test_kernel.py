"""The Colab kernel: it answers at once, rents at the first real cell, and outlives its runtimes."""

import io
import os
import unittest
from unittest import mock

import jupyter_kernel_test
import pytest

from tests.support.notebook import open_notebook
from tests.support.waiting import until


@pytest.fixture
def opened(local, here, colab_kernel):
    def open_one(name="My study.ipynb", **settings):
        return open_notebook(local, here, {"JPY_SESSION_NAME": name}, colab_kernel, **settings)

    return open_one


def test_only_a_real_cell_rents(opened, local):
    with opened() as notebook:
        assert notebook.complete("zi") == ["zip"]
        assert "iterable" in notebook.inspect("zip")
        assert notebook.run_hidden("import os; editor = 1")["status"] == "ok"
        for cell in ("len?", "model?", "# only a comment", "%colab_status", "%%local\nx = editor"):
            notebook.check(cell)
        assert notebook.complete("edit") == []
        assert local.machines() == []

        failed = notebook.run("open('a.txt', 'w').write('kept')\n\nweights = 1 / 0")
        assert (failed.reply["ename"], failed.reply["evalue"]) == (
            "ZeroDivisionError",
            "division by zero",
        )
        assert "No T4 was provisioned" in failed.text
        assert "Project 'My-study' is new" in failed.text
        assert "Cell In[6], line 3" in failed.text
        assert (local.content() / "a.txt").read_text() == "kept"


@pytest.mark.slow
def test_it_sleeps_resumes_restarts_and_hands_over_at_its_shutdown(opened, local):
    with opened(idle_seconds=4) as notebook:
        notebook.check("path = '/content/a.txt'\nopen(path, 'w').write('kept')")
        until(lambda: notebook.complete("pa") is None or not local.machines())
        notebook.check("%config SessionManager.idle_seconds = 900")
        assert "kept" in notebook.check("print(open(path).read())").text

        notebook.restart()
        assert "kept False" in notebook.check("print(open('a.txt').read(), 'path' in dir())").text
        notebook.check("later = 7")
        notebook.kernel.shutdown_kernel()
    until(lambda: not local.machines())
    with opened() as notebook:
        assert notebook.check("print(later * 6)").text.endswith("42\n")


@pytest.mark.slow
def test_a_shutdown_waits_for_a_running_cell_and_spares_another_client(opened, local, here):
    wait = f"print('on', flush=True)\nwhile not os.path.exists('{here}/go'): time.sleep(0.05)\n"
    with opened() as notebook:
        notebook.begin(f"import os, time\n{wait}result = 42", "on")
        notebook.kernel.shutdown_kernel()
    with local.manager() as manager:
        assert manager.job("last").status == "running"
    (here / "go").touch()
    until(lambda: not local.machines())

    other = local.manager()
    with opened() as notebook:
        told = notebook.check("print(result)").text
        assert "went on as job" in told
        assert "It is completed" in told
        assert told.endswith("42\n")
        other.run_cell("pass")
        notebook.kernel.shutdown_kernel()
    assert other.status().runtimes[0].release_in > 800
    other.run_cell("pass", start=False)


@pytest.mark.slow
def test_it_passes_jupyters_own_kernel_tests(local, colab_kernel, here, monkeypatch):
    class Suite(jupyter_kernel_test.KernelTests):
        kernel_name, language_name, file_extension = colab_kernel, "python", ".py"
        code_hello_world = "print('hello, world')"
        code_stderr = "import sys; print('test', file=sys.stderr)"
        completion_samples = ({"text": "zi", "matches": {"zip"}},)
        complete_code_samples = ("1", "print('hello, world')", "def f(x):\n  return x*2\n\n")
        incomplete_code_samples = ("print('''hello", "def f(x):\n  x*2")
        invalid_code_samples = ("import = 7q",)
        code_page_something, code_inspect_sample = "zip?", "zip"
        code_generate_error = "raise ValueError('oops')"
        code_execute_result = ({"code": "1+2+3", "result": "6"},)
        code_display_data = (
            {
                "code": "from IPython.display import HTML; display(HTML('<b>a</b>'))",
                "mime": "text/html",
            },
        )
        code_clear_output = "from IPython.display import clear_output; clear_output()"

        @classmethod
        def setUpClass(cls):
            super().setUpClass()
            cls.kc.execute_interactive("pass", timeout=120)  # Its receipts are no test's output.

    monkeypatch.chdir(here)
    with mock.patch.dict(os.environ, local.environment()):
        tests = unittest.defaultTestLoader.loadTestsFromTestCase(Suite)
        result = unittest.TextTestRunner(io.StringIO()).run(tests)
    assert (result.errors, result.failures) == ([], [])
    assert result.testsRun >= 12
    assert [why for _, why in result.skipped if "history" not in why.lower()] == []


def test_installing_and_removing(command, local):
    ran = command(local, "kernel install --gpu a100 --high-mem -p vision --json")
    assert ran.json == {
        "name": "colab-a100-high-mem-vision",
        "display_name": "Colab A100 (high RAM) · vision",
    }
    assert "no Colab kernel 'python3'" in command(local, "kernel remove python3").err
    assert command(local, "kernel remove", ran.json["name"]).code == 0
    assert command(local, "kernel remove", ran.json["name"]).code == 2
    assert (
        command(local, "kernel install --gpus T4").err
        == "Error: There is no --gpus. Did you mean --gpu?\n"
    )
