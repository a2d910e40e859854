"""Nothing needs more of Colab's proxy than Google's own CLI does."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from colab_persist_ext import RemoteError
from colab_persist_ext.events import Output
from colab_persist_ext.jupyter import channel
from colab_persist_ext.manager.cells import run
from colab_persist_ext.manager.connection import control
from tests.promises import evidence
from tests.standin import ColabStandIn
from tests.standin.switches import PLAINEST
from tests.support.sites import Events, Site, detached, printed
from tests.support.waiting import until

NOISE = random.Random(0).randbytes(1 << 20)
PROXIES = {name: {name: value} for name, value in PLAINEST.items()} | {"all": PLAINEST}
HELD = "import os, time\nwhile not os.path.exists({!r}): time.sleep(0.02)".format


@pytest.fixture(scope="module")
def resumable(sandbox, tmp_path_factory):
    """No runtime is up, and the store has a checkpoint."""
    with ColabStandIn() as colab, Site(tmp_path_factory.mktemp("home"), colab) as site:
        site.manager().run_cell("step = 41; open('weights', 'w').write('trained')", stop=True)
        yield site


@pytest.fixture(scope="module")
def running(sandbox, tmp_path_factory):
    with ColabStandIn(line=True) as colab, Site(tmp_path_factory.mktemp("home"), colab) as site:
        with site.manager() as manager:
            detached(manager, "")  # It waits for all of the runtime's kernels.
        yield site


@pytest.fixture
def manager(running):
    with running.manager() as manager:
        manager.run_cell("")
        yield manager
    running.colab.on_message = None


@pytest.fixture
def _always_after_a_pause(monkeypatch):
    monkeypatch.setattr(channel, "_TRUSTED_SECONDS", 0.001)
    monkeypatch.setattr(channel, "_ECHO_SECONDS", 1)


def handshakes(colab):
    return sum(request.path.endswith("/channels") for request in colab.requests)


@pytest.mark.slow
@pytest.mark.parametrize("proxy", PROXIES)
def test_the_main_job_jobs_transfers_and_variables(resumable, proxy, tmp_path, events):
    resumable.colab.faults.set_proxy(PROXIES[proxy])
    manager, go = resumable.manager(), f"go-{proxy}"
    manager.run_cell("print(open('weights').read(), step); display(1); 2", listener=events)
    shown = [output.kind for output in events.of(Output) if output.kind != "stream"]
    assert (events.printed, shown) == ("trained 41\n", ["display_data", "execute_result"])
    values = {"small": NOISE[:50_000], "large": NOISE}
    assert manager.run_cell("", inputs=values, outputs=list(values)).variables == values
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        manager.run_cell("del small, large; 1 / 0")

    (tmp_path / proxy).write_bytes(NOISE)
    manager.put(tmp_path / proxy)
    manager.get(proxy, tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == NOISE

    (tmp_path / "job.py").write_text(f"import os; os.remove({proxy!r}); print('x' * 5000)")
    assert manager.run_script(tmp_path / "job.py").log_tail.endswith("x" * 1000 + "\n")
    job = manager.detach_cell(f"during = {proxy!r}\n{HELD(go)}\ndel during")
    until(lambda: {"step", "during"} <= {found.name for found in manager.variables()})
    assert "during" in until(lambda: manager.complete("duri", 4))["matches"]
    assert [k["execution_state"] for k in resumable.colab.vm.kernels()].count("busy") >= 2
    (resumable.workspace() / go).touch()
    assert manager.job(job.id, follow=True).status == "completed"

    manager.run_cell(f"open('last', 'w').write({proxy!r})")
    assert (manager.stop().runtime_cleanup, resumable.machines()) == ("verified", [])
    assert evidence.on_drive(resumable.colab)["last"] == proxy


@pytest.mark.slow
@pytest.mark.parametrize("frames", ["refused", "emptied", "dropped"])
def test_a_missing_route_is_tried_once_for_each_runtime(cloud, frames, monkeypatch):
    monkeypatch.setattr(control, "_BUFFER_SECONDS", 1)
    colab = cloud.colab
    colab.faults.binary_frames = frames
    for client in (b"first", b"second"):
        with cloud.manager() as manager:
            values = {"value": client + NOISE}
            assert manager.run_cell("", inputs=values, outputs=["value"]).variables == values
    assert colab.vm.binary_frames == 1
    assert sum(request.path.startswith("/files/") for request in colab.requests) == 1
    assert sum(request.path.endswith(".pyz") for request in colab.requests) == 1


@pytest.mark.usefixtures("_always_after_a_pause")
def test_unanswered_pings_are_not_waited_for(running, manager, monkeypatch):
    monkeypatch.setattr(channel, "_ECHO_SECONDS", 600)  # Longer than a test may take.
    before = handshakes(running.colab)
    assert [printed(manager, f"print({n})") for n in range(3)] == ["0\n", "1\n", "2\n"]
    assert handshakes(running.colab) == before


@pytest.mark.usefixtures("_always_after_a_pause")
def test_a_dead_socket_is_found_without_pongs(running, manager):
    manager.run_cell("runs = 0")
    running.colab.line.go_dead()
    assert printed(manager, "runs += 1; print(runs)") == "1\n"


@pytest.mark.usefixtures("_always_after_a_pause")
def test_an_answer_to_a_prompt_is_not_sent_on_a_dead_socket(running, manager):
    def ask(prompt, is_secret):
        running.colab.line.go_dead()
        threading.Event().wait(0.01)  # Until the socket has been quiet for too long.
        return prompt.upper()

    assert printed(manager, "print(input('a'), input('b'))", ask=ask).split()[-2:] == ["A", "B"]


@pytest.mark.slow
@pytest.mark.usefixtures("_always_after_a_pause")
def test_a_running_cells_output_goes_on_after_an_absence(running, manager, monkeypatch, events):
    code = f"print('before')\n{HELD('awake')}\nprint('after')\n{HELD('seen')}"
    with ThreadPoolExecutor() as pool:
        cell = pool.submit(manager.run_cell, code, listener=events)
        try:
            until(lambda: events.printed)
            running.colab.vm.deafen_websockets("colab-persist-kernel-default")
            (running.workspace() / "awake").touch()
            monkeypatch.setattr(run, "_ABSENCE_SECONDS", 0)
            until(lambda: events.printed == "before\nafter\n")
        finally:
            (running.workspace() / "awake").touch()
            (running.workspace() / "seen").touch()
        cell.result()


@pytest.mark.slow
def test_a_cell_on_a_socket_that_has_just_died_is_sent_again(running, manager, monkeypatch):
    monkeypatch.setattr(channel, "_TRUSTED_SECONDS", 600)
    monkeypatch.setattr(run, "_ARRIVAL_SECONDS", 0)
    manager.run_cell("runs = 0")
    running.colab.vm.deafen_websockets("colab-persist-kernel-default")
    assert printed(manager, "runs += 1; print(runs)") == "1\n"


@pytest.mark.slow
@pytest.mark.usefixtures("_always_after_a_pause")
def test_a_cell_waits_behind_a_silent_one_and_runs_once(running, manager, monkeypatch):
    monkeypatch.setattr(run, "_ARRIVAL_SECONDS", 0)
    manager.detach_cell(f"runs = 0\n{HELD('go')}")
    until(lambda: "runs" in [found.name for found in manager.variables()])
    events, sent = Events(), []
    running.colab.on_message = sent.append
    with ThreadPoolExecutor() as pool:
        cell = pool.submit(manager.run_cell, "runs += 1; print(runs)", listener=events)
        until(lambda: sum("status.json" in str(message) for message in sent) >= 4 or cell.done())
        tries = sum("runs += 1" in str(message) for message in sent)
        (running.workspace() / "go").touch()
        cell.result()
    assert (events.printed, printed(manager, "print(runs)")) == ("1\n", "1\n")
    assert tries == 1


def test_a_request_is_neither_echoed_nor_kept(running, manager, monkeypatch):
    monkeypatch.setenv("MODEL_TOKEN", "hf_0123456789")
    before = running.colab.line.carried["down"]
    manager.run_cell("", inputs={"small": NOISE[:60_000]}, secrets=["MODEL_TOKEN"])
    assert running.colab.line.carried["down"] - before < 30_000
    code = "import json; print(json.dumps(get_ipython().history_manager.input_hist_raw))"
    history = json.loads(printed(manager, code))
    assert (history[-1], [entry for entry in history if "colab-persist" in entry]) == (code, [])


def test_a_client_does_not_go_on_overhearing_the_large_answers_of_another(running, manager):
    with running.manager() as other:
        other.run_cell("for n in range(2000): open(f'file-{n}', 'w').close()", project="other")
        sockets = len(running.colab.vm.websockets)
        assert len(other.files(project="other").files) >= 2000
        until(lambda: len(running.colab.vm.websockets) < sockets)
    assert printed(manager, "print('back')") == "back\n"
