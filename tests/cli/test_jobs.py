"""The commands that need a runtime."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import requests

from tests.standin.faults import Consent

PROGRAM = [sys.executable, "-m", "colab_persist_ext"]


def test_run_keeps_stdout_for_the_script_and_passes_on_its_exit_code(command, shared_local):
    Path("echo.py").write_text("import sys; print(sys.argv[1:]); sys.exit(7)")
    ran = command(shared_local, "run --keep echo.py -- --json -- x")
    assert (ran.code, ran.out) == (7, "['--json', '--', 'x']\n")
    assert "failed, exit code 7" in ran.err
    assert "\r" not in ran.err

    ran = command(shared_local, "run --keep --json echo.py")
    assert (ran.code, ran.json["exit_code"], ran.json["log_tail"]) == (7, 7, "[]\n")
    assert ran.json["checkpoint"]["durability"] == "local_synced"


@pytest.mark.parametrize(
    ("code", "options", "exit_code"),
    [
        ("pass", "", 0),
        ("import os; os.kill(os.getpid(), 15)", "", 143),
        ("import time; time.sleep(600)", "--timeout 0.3", 124),
    ],
)
def test_other_endings_have_a_shell_s_exit_codes(command, shared_local, code, options, exit_code):
    Path("job.py").write_text(code)
    assert command(shared_local, f"run --keep job.py {options}").code == exit_code


def test_a_detached_job_is_listed_shown_and_cancelled(command, shared_local):
    Path("job.py").write_text("import time; time.sleep(600)")
    id = command(shared_local, "run --keep --detach job.py").out.strip()
    assert command(shared_local, "job --json").json["jobs"][0]["id"] == id
    refused = command(shared_local, "stop")
    assert refused.code == 1
    assert f"colab-persist job {id} --cancel" in refused.err
    assert re.search(rf"{id} .* default +running .* job.py", command(shared_local, "status").out)

    assert command(shared_local, f"job {id} --cancel").code == 0
    assert f"Job {id} (job.py): cancelled" in command(shared_local, f"job {id}").out
    assert command(shared_local, f"job {id} --follow").code == 130


def test_a_runtime_is_saved_listed_and_rolled_back(command, shared_local):
    Path("write.py").write_text("import sys; open('version', 'w').write(sys.argv[1])")
    command(shared_local, "run --keep -p story write.py -- one")
    saved = command(shared_local, "save --json -m first").json["checkpoints"]
    (first,) = (found["snapshot"] for found in saved if found["project"] == "story")
    command(shared_local, "run --keep -p story write.py -- two")

    listed = command(shared_local, "checkpoints -p story --verify").out
    assert first in listed
    assert "none damaged" in listed
    assert "not empty" in command(shared_local, f"restore {first} -p story").err
    assert command(shared_local, "restore -p story --to copy").code == 0
    assert Path("copy/version").read_text() == "two"
    assert f"Restored {first}" in command(shared_local, f"restore {first} -p story --replace").out
    assert (shared_local.workspace("story") / "version").read_text() == "one"


def test_run_shows_progress_on_a_terminal_and_releases_the_runtime(shared_local, tmp_path):
    (tmp_path / "job.py").write_text("print('trained')")
    screen, terminal = pty.openpty()
    line = [*PROGRAM, "run", tmp_path / "job.py"]
    with subprocess.Popen(line, env=shared_local.environment(), stdout=terminal, stderr=terminal):
        os.close(terminal)
        drawn = b""
        with open(screen, "rb", buffering=0) as reader, suppress(OSError):  # It ends in EIO.
            while more := reader.read(4096):
                drawn += more
    lines = [line.rpartition("\r")[2] for line in drawn.decode().split("\r\n")]
    assert b"\rReleasing runtime 'default'" in drawn
    assert "trained" in lines
    assert lines[-2].endswith("Its runtime is gone: cleanup verified.")
    assert shared_local.machines() == []


@pytest.mark.slow
def test_on_colab_consent_is_relayed_and_an_unverified_cleanup_is_a_failure(command, cloud):
    faults = cloud.colab.faults
    faults.consent = Consent.BY_LINK
    line = [*PROGRAM, "start", "--gpu", "t4"]
    with subprocess.Popen(
        line, env=cloud.environment(), stderr=subprocess.PIPE, text=True
    ) as start:
        requests.get(next(said for said in start.stderr if said.startswith("http")).strip())
        assert "Drive mounted" in start.stderr.read()

    Path("job.py").write_text("open('weights', 'w').close()")
    assert command(cloud, "run --keep job.py").code == 0
    assert "drive, not mounted" in command(cloud, "status").out
    assert command(cloud, "mount").out == "Drive is mounted.\n"
    assert command(cloud, "status --json").json["runtimes"][0]["drive_mounted"] is True

    faults.flush_failing = True
    unsaved = command(cloud, "run --json job.py")
    assert (unsaved.code, unsaved.json["exit_code"], len(cloud.machines())) == (1, 0, 1)
    faults.flush_failing, faults.release_ignored = False, True
    ran = command(cloud, "run --json job.py", release_seconds=0.5)
    assert (ran.code, ran.json["exit_code"], ran.json["runtime_cleanup"]) == (1, 0, "unverified")
    assert command(cloud, "stop", release_seconds=0.5).code == 1
    assert "may still bill" in command(cloud, "doctor", release_seconds=0.5).out
    faults.release_ignored = False
    stopped = command(cloud, "stop --json")
    assert (stopped.code, stopped.json["runtime_cleanup"], cloud.machines()) == (0, "verified", [])

    synced = cloud.colab.drive.folder / "colab-persist"
    assert command(cloud, "restore --to copy --store", synced).code == 0
    assert Path("copy/weights").exists()


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("run missing.py", 2, "no script at"),
        ("run job.py --gpu v5e1", 2, "Choose from T4, L4"),
        ("run job.py --epochs 3", 2, "own arguments after --"),
        ("run job.py --provider locl", 2, "Choose from colab, colab-api, local"),
        ("run job.ipynb", 2, "is not a valid notebook"),
        ("--provider local status", 2, "--provider goes after the command"),
        ("job --cancel", 2, "Give the job's id"),
        ("job nobody", 2, "colab-persist job lists them"),
        ("save", 1, "Start it with colab-persist start."),
        ("mount", 1, "Start it with colab-persist start."),
        ("restore", 1, "Start it with colab-persist start."),
        ("mcp --root missing", 2, "is not a folder"),
    ],
)
def test_a_refusal_names_the_next_step_and_rents_nothing(command, local, line, code, words):
    Path("job.py").touch()
    Path("job.ipynb").touch()
    ran = command(local, line)
    assert (ran.code, ran.out, local.machines()) == (code, "", [])
    assert words in ran.err


def test_with_json_an_error_is_json_too(command, local):
    assert command(local, "save --json").json["error"]["type"] == "NoRuntimeError"
