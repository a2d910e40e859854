"""The ledger is a stored format: what a release wrote opens in every later one."""

import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from colab_persist_ext import ColabPersistError, NewerFormatError, SessionManager


def run_sql(home, script):
    home.mkdir(exist_ok=True)
    with closing(sqlite3.connect(home / "ledger.sqlite")) as ledger:
        ledger.executescript(script)


def test_a_version_1_ledger_opens_whole(control_plane, tmp_path):
    run_sql(tmp_path, Path(__file__).with_name("ledger_v1.sql").read_text())
    account = {"colab_url": control_plane.url, "credentials": control_plane.credentials}
    with SessionManager(home=tmp_path, **account) as manager:
        (job,) = manager.jobs()
        (checkpoint,) = manager.checkpoints().checkpoints
    assert (job.label, job.status, job.exit_code) == ("train.py", "completed", 0)
    assert (job.runtime_cleanup, job.checkpoint) == ("verified", checkpoint)
    assert (checkpoint.files, checkpoint.durability) == (2, "drive_flush_confirmed")


def test_a_newer_or_damaged_ledger_is_refused_and_left_alone(tmp_path):
    run_sql(tmp_path, "PRAGMA user_version = 2")
    newer = (tmp_path / "ledger.sqlite").read_bytes()
    for content, error in ((newer, NewerFormatError), (b"not SQLite" * 50, ColabPersistError)):
        (tmp_path / "ledger.sqlite").write_bytes(content)
        with pytest.raises(error, match=r"ledger\.sqlite"):
            SessionManager(home=tmp_path, provider="local").start()
        assert (tmp_path / "ledger.sqlite").read_bytes() == content
        assert not (tmp_path / "runtimes").exists()


def test_a_new_home_is_private(local):
    local.manager().status()
    assert stat.S_IMODE(local.home.stat().st_mode) == 0o700
    assert stat.S_IMODE((local.home / "ledger.sqlite").stat().st_mode) == 0o600
