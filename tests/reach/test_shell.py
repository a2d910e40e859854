"""`colab-persist shell`, from a real terminal and from pipes."""

import signal
import subprocess
import sys

import pexpect
import pytest

from colab_persist_ext import InvalidRequestError, RuntimeBusyError
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SHELL = [sys.executable, "-m", "colab_persist_ext", "shell"]


@pytest.fixture(scope="module")
def manager(shared_cloud):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_TOKEN", "hf_0123456789")
        manager = shared_cloud.manager()
        manager.run_cell("%env MODE=offline", secrets=["MY_TOKEN"])
    return manager


def work_of(manager):
    return " ".join(manager.status().runtimes[0].work)


def test_a_command_has_the_cells_environment_its_streams_and_its_exit_code(manager, shared_cloud):
    script = 'cat; echo " $MODE $MY_TOKEN ${PWD##*/} $0"; echo oops >&2; exit 7'
    done = subprocess.run(
        [*SHELL, "--", "sh", "-c", script, "a; b"],
        input=b"\xff\x00bytes",
        env=shared_cloud.environment(),
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (7, b"oops\n")
    assert done.stdout == b"\xff\x00bytes offline [secret] default a; b\n"
    missing = manager.shell(["no-such-program"])
    assert (b"not found" in b"".join(data for data, _ in missing), missing.exit_code) == (True, 127)


def test_a_terminal_resizes_takes_ctrl_c_and_counts_as_work(manager, shared_cloud, tmp_path):
    terminal = pexpect.spawn(
        SHELL[0], SHELL[1:], env=shared_cloud.environment(), dimensions=(30, 90), timeout=60
    )
    terminal.sendline("stty size")
    terminal.expect("30 90")
    terminal.setwinsize(41, 101)
    terminal.sendline("until stty size | grep 101; do sleep 0.1; done; sleep 600")
    terminal.expect("41 101")
    until(lambda: "shell" in work_of(manager))
    with pytest.raises(RuntimeBusyError, match="while shell"):
        manager.stop()
    until(lambda: terminal.sendintr() or not work_of(manager))

    manager.save()  # It unmounts Drive, which typing must bring back.
    terminal.sendline("echo typed > note.txt; exit 3")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 3
    assert manager.status().runtimes[0].drive_mounted
    manager.get("note.txt", tmp_path, at=manager.save()[0].snapshot)
    assert (tmp_path / "note.txt").read_text() == "typed\n"


def test_a_command_ends_with_its_client_or_on_request(manager):
    with manager.shell(["sleep", "600"]):
        until(lambda: work_of(manager))
    until(lambda: not work_of(manager))
    stream = manager.shell(["sleep", "600"])
    until(lambda: work_of(manager))
    manager.cancel(work_of(manager).split()[1])
    assert (list(stream), stream.exit_code) == ([], -1)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT])
def test_a_command_heeds_what_a_server_under_nohup_ignores(local, number):
    manager, before = local.manager(), signal.signal(number, signal.SIG_IGN)
    try:
        manager.run_cell("pass")
    finally:
        signal.signal(number, before)
    stream = manager.shell(["sh", "-c", f"ulimit -c 0; kill -{number:d} $$"])
    assert (list(stream), stream.exit_code) == ([], -number)


def test_it_needs_a_paid_balance(manager, shared_cloud, monkeypatch):
    monkeypatch.setattr(shared_cloud.colab, "balance", 0)
    with pytest.raises(InvalidRequestError, match="only with a paid balance"):
        manager.shell()
