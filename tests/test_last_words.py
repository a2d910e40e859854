"""What a failed run ends with, since CI keeps only the end."""

import subprocess
import sys
from pathlib import Path

import pytest

FAILING = """
import shutil, pytest
from tests.support.sites import Site

@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (ours := home / "runtimes/one/root/content/colab-persist").mkdir(parents=True)
    (home / "client.log").write_text("earlier\\n" * 9000 + "the client's last")
    (ours / "runtime.log").write_text("earlier\\n" * 9000 + "the runtime's last")
    try:
        with Site(home):
            raise OSError("no start")
    finally:
        shutil.rmtree(home)

@pytest.mark.parametrize("number", range(5))
def test_on_it(shared, number): pass

@pytest.mark.timeout(5)
def test_that_hangs(tmp_path):
    (tmp_path / "client.log").write_text("still waiting")
    with Site(tmp_path):
        __import__("time").sleep(600)
"""


@pytest.mark.slow
def test_the_logs_of_a_failed_setup_and_of_a_timeout_come_last(tmp_path):
    (tmp_path / "test_failing.py").write_text(FAILING)
    command = [sys.executable, "-m", "pytest", "-n1", "-ra", "-p", "tests.support.last_words"]
    done = subprocess.run(
        [*command, tmp_path], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    end = done.stdout[-8000:].partition("last words of 3 of 6 failures")[2]
    for words in (
        "no start",
        "the client's last",
        "the runtime's last",
        "Timeout",
        "still waiting",
    ):
        assert words in end, done.stdout
