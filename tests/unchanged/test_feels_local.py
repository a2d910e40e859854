"""What a person expects of any cell also holds for a remote one."""

import re
import threading

import pytest
import requests

from colab_persist_ext import InvalidRequestError
from colab_persist_ext.events import ConsentNeeded
from colab_persist_ext.manager.arguments import project_named_after
from tests.standin import Consent
from tests.support.notebook import open_notebook
from tests.support.waiting import until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module", params=["shared_local", "shared_cloud"])
def notebook(request, folder):
    with open_notebook(request.getfixturevalue(request.param), folder) as opened:
        opened.check("%%colab_run\nimport os, threading, time\nremote_model = 1")
        yield opened


def wait_for(file):
    return f"print('waiting', flush=True)\nwhile not os.path.exists('{file}'): time.sleep(0.02)\n"


def test_completion_and_help_are_the_remote_kernels_also_while_it_is_busy(notebook, tmp_path):
    notebook.check("remote_decoy = 1")
    notebook.check(f"%%colab_run --detach\n{wait_for(tmp_path / 'go')}")
    until(lambda: "waiting" in notebook.check("%colab_job last").text)
    until(lambda: notebook.complete("%%colab_run --gpu L4\nx = remote_") == ["remote_model"])
    assert "int" in notebook.inspect("%%colab_run\nremote_model")
    (tmp_path / "go").touch()
    notebook.check("%colab_job last --follow")
    assert notebook.complete("remote_") == ["remote_decoy"]
    assert notebook.complete("%%colab_run --s") == ["--secret", "--source", "--stop"]
    assert notebook.complete("%colab_start --gpu A") == ["A100"]


def test_a_traceback_counts_as_the_page_does_and_debug_opens_the_remote_frame(notebook):
    defined = notebook.check(
        "# A comment\n%%colab_run\ndef fail(depth):\n    raise ValueError(depth)"
    )
    cell = notebook.run("%%colab_run\n\nfail(41)")
    for shown, line in ((defined, "4     raise"), (cell, "3 fail")):
        assert f"Cell In[{shown.reply['execution_count']}]" in cell.text
        assert f"--> {line}" in cell.text

    class Answers(dict):
        typed = iter(["p depth + 1", "q"])

        def __missing__(self, prompt):
            return next(self.typed)

    assert "\n42\n" in notebook.check("%debug", answers=Answers()).text


def test_an_interrupt_shows_where_the_code_was_and_the_cell_is_listed(notebook):
    sent = threading.Event()

    def interrupt(cell):
        if "waiting" in cell.text and not sent.is_set():
            sent.set()
            notebook.kernel.interrupt_kernel()

    cell = notebook.run(f"%%colab_run\n{wait_for('never')}", on_output=interrupt)
    assert cell.reply["ename"] == "KeyboardInterrupt"
    assert re.search(r"--> \d .*(while not|waiting)", cell.text)
    assert "cancelled" in notebook.check("%colab_job last").text


def test_what_a_reloaded_page_lost_is_still_there(notebook):
    notebook.run("%%colab_run\nfor n in range(50): print('line', n)\n{}['gone']")
    last = notebook.check("%colab_job last").text
    assert all(text in last for text in ("line 0\n", "line 49\n", "KeyError: 'gone'", "failed"))
    assert "for n in range(50)" in notebook.check("%colab_job").text


def test_a_threads_prints_appear_with_the_next_cell(notebook, tmp_path):
    notebook.check(
        "%%colab_run\ndef talk():\n"
        f"    while not os.path.exists('{tmp_path}/go'): time.sleep(0.02)\n"
        f"    print('from the thread', flush=True); open('{tmp_path}/done', 'w').close()\n"
        "threading.Thread(target=talk).start()"
    )
    (tmp_path / "go").touch()
    until((tmp_path / "done").exists)
    assert notebook.check("%%colab_run\nprint('next')").text == "from the thread\nnext\n"


def test_an_upload_reads_only_what_the_person_names(notebook, folder):
    (folder / "a.csv").write_text("1,2")
    home = notebook.check("print(__import__('os').environ['COLAB_PERSIST_HOME'], end='')").text
    notebook.check("%%colab_run\nfrom google.colab import files\n!rm -f a.csv")

    class Answers(dict):
        typed = iter(["absent.csv", f"{home}/ledger.sqlite", '"*.csv"'])

        def __missing__(self, prompt):
            assert "Its path on this computer" in prompt
            return next(self.typed)

    cell = notebook.check(
        "%%colab_run\nprint(files.upload(), open('a.csv').read())", answers=Answers()
    )
    assert "There is no file at" in cell.text
    assert "never leave this computer" in cell.text
    assert cell.text.endswith("{'a.csv': b'1,2'} 1,2\n")


def test_a_download_cannot_leave_the_notebooks_folder(notebook, folder, tmp_path):
    cell = notebook.run(
        "%%colab_run\nfrom google.colab import files\nopen('ok.txt', 'w').close()\n"
        "files.download('ok.txt')\nown = f\"outputs/downloads/{os.environ['COLAB_RUN_ID']}\"\n"
        f"os.symlink('{tmp_path}', f'{{own}}/link'); os.makedirs(f'{{own}}/deep/er'); 1 / 0"
    )
    assert cell.reply["ename"] == "ZeroDivisionError"
    assert re.search(rf"Fetched {folder}/ok.*txt", cell.text)
    assert [path for path in folder.iterdir() if not path.is_file()] == []


def test_a_missing_secret_is_colabs_error_with_our_remedy(notebook):
    cell = notebook.run("%%colab_run\nfrom google.colab import userdata\nuserdata.get('HOME')")
    assert cell.reply["ename"] == "SecretNotFoundError"
    assert "pass it with --secret HOME" in cell.text


def test_a_slip_in_a_flag_gets_one_short_line(notebook):
    assert (
        notebook.run("%%colab_run --gpus T4\n1").text
        == "UsageError: There is no --gpus. Did you mean --gpu?\n"
    )


def test_one_line_makes_even_the_rest_of_its_own_cell_remote(local, here):
    with open_notebook(local, here) as notebook:
        first = notebook.check("%colab_auto --cpu\nplace = 'there'\n!touch made.txt")
        assert "project 'thesis', CPU" in first.text
        assert [path.name for path in here.iterdir()] == []
        assert notebook.check("# Mine\n%%local\nprint('place' in dir())").text == "False\n"
        mixed = notebook.run("print(place)\n%colab_save\ntext = '''\n%colab_stop\n'''\n1 / 0")
        assert re.match(r"there\nCheckpoint \w+ of 'thesis' \(1 file", mixed.text)
        assert "--> 6 1 / 0" in mixed.text
        assert (
            "%colab_use --secret KEY"
            in notebook.run("__import__('google.colab').colab.userdata.get('KEY')").text
        )
        assert notebook.check("%colab_auto --off\nprint('place' in dir())").text.endswith("False\n")


@pytest.mark.slow
def test_a_restart_leaves_the_cell_running_as_a_job(local, here):
    with open_notebook(local, here) as notebook:
        notebook.begin(
            f"%%colab_run\nimport os, time\n{wait_for(here / 'go')}print('the end')", "waiting"
        )
        notebook.restart()

        def let_it_end(cell):
            if "went on as job" in cell.text:
                (here / "go").touch()

        told = notebook.check("%%colab_run\npass", on_output=let_it_end).text
        follow = re.search(r"Follow it with (%colab_job \w+ --follow), or end it with", told)[1]
        assert notebook.check(follow).text.startswith("waiting\nthe end\n")
        assert "went on" not in notebook.check("%%colab_run\npass").text


@pytest.mark.slow
def test_two_notebooks_hear_of_each_other_once_and_of_each_others_deeds(local, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
    with open_notebook(local, tmp_path / "a") as a, open_notebook(local, tmp_path / "b") as b:
        assert "also been used" not in a.check("%%colab_run\nmodel = 1").text
        a.check("%colab_save")
        told = b.check("%%colab_run\nmodel = 2").text
        assert f"has also been used from {tmp_path / 'a'}" in told
        assert "%colab_use -p b" in told
        assert b.check("%%colab_run\npass").text == ""

        assert f"also affects {tmp_path / 'b'}" in a.check("%colab_restore --replace").text
        assert f"also affects {tmp_path / 'b'}" in a.check("%colab_stop").text
        told = b.check("%%colab_run\npass").text
        assert f"{tmp_path / 'a'} restored project 'default'" in told
        assert f"{tmp_path / 'a'} saved and stopped runtime 'default'" in told

        told = b.check("%colab_use -p defualt\n%colab_start").text
        assert "Project 'defualt' is new, and empty. Did you mean 'default'?" in told


def test_code_that_has_gone_stale_is_named_and_colab_use_sends_it(local, here):
    (here / "lib.py").write_text("N = 1")
    with open_notebook(local, here) as notebook:
        notebook.check("%%colab_run --source .\nimport lib")
        assert notebook.check("%%colab_run\nlib.N").text == "1\n"
        (here / "lib.py").write_text("N = 22")
        assert f"%colab_use --source {here} sends it" in notebook.check("%%colab_run\nlib.N").text
        notebook.check("%colab_use --source .")
        assert notebook.check("%%colab_run\nlib.N").text.endswith("22\n")


@pytest.mark.slow
@pytest.mark.parametrize("detach", [False, True])
def test_signing_in_waits_for_the_persons_consent(cloud, detach):
    manager, asked = cloud.manager(consent_seconds=1), []
    manager.start()
    code = "from google.colab import auth; auth.authenticate_user()"

    def agree(event):
        if isinstance(event, ConsentNeeded):
            asked.append(event.resource)
            requests.get(event.url)

    cloud.colab.faults.consent = Consent.BY_LINK
    with pytest.raises(Exception, match="Nobody allowed the runtime to use the Google account"):
        manager.detach_cell(code) if detach else manager.run_cell(code)
    assert "auth_user_ephemeral" not in cloud.colab.vm.credentials
    manager.consent_seconds = 60
    if detach:
        assert manager.wait(manager.detach_cell(code, listener=agree).id).status == "completed"
    else:
        manager.run_cell(code, listener=agree)
    assert asked == ["the Google account"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_nearest_pyproject_names_the_project(local, here, monkeypatch, encoding):
    monkeypatch.chdir(here)
    file = here.parent / "pyproject.toml"
    file.write_text('[tool.colab-persist]\r\nproject = "ours"', encoding)
    assert local.manager().project_for(here / "a.ipynb") == "ours"
    assert local.manager(project="mine").project == "mine"
    for text, cause in (
        ("projects = 1", "only project"),
        ("project = 'a b'", "pyproject.toml"),
        ("=", "TOML"),
    ):
        file.write_text(f"[tool.colab-persist]\n{text}", encoding)
        with pytest.raises(InvalidRequestError, match=cause):
            local.manager().start()
    file.write_text("not our [business")
    assert local.manager().project_for(here / "a.ipynb") == "a"


def test_names_that_lose_letters_stay_apart(tmp_path):
    names = ["训练.ipynb", "测试.ipynb", "a" * 70, "a" * 71, "..ipynb", "Fine tune (v1.2).ipynb"]
    projects = [project_named_after(tmp_path / name) for name in names]
    assert len(set(projects)) == len(names)
    assert all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name in projects)
    assert projects[-1] == "Fine-tune-v1-2"
