"""What every process of a run inherits. No packet is sent: the guard is asked, not evaded."""

import subprocess
import sys


def test_a_child_process_is_refused_and_recorded(sandbox):
    code = "import sys; sys.audit('socket.connect', None, ('example.invalid', 443))"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "tests may reach only loopback" in child.stderr
    record = sandbox / "attempts.txt"
    assert "example.invalid" in record.read_text()
    record.unlink()


def test_a_child_process_heeds_ctrl_c_however_the_run_was_started():
    code = "import signal; signal.raise_signal(signal.SIGINT)"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "KeyboardInterrupt" in child.stderr
