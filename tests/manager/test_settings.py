import ast
import json
import re
from pathlib import Path

import pytest

from colab_persist_ext import InvalidRequestError, NewerFormatError, SessionManager


def configured(home, text, encoding="utf-8", **settings):
    (home / "config.json").write_bytes(text.encode(encoding))
    return SessionManager(home=home, **settings)


def test_code_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("COLAB_PERSIST_IDLE_SECONDS", "2")
    monkeypatch.setenv("COLAB_PERSIST_ACCELERATOR", "G4")
    monkeypatch.setenv("COLAB_PERSIST_SAVE_VARIABLES", "false")
    monkeypatch.setenv("COLAB_PERSIST_EXCLUDE", '["*.tmp"]')
    stored = {"version": 1, "accelerator": "T4", "idle_seconds": 1, "max_units": 5}
    manager = configured(tmp_path, json.dumps(stored), accelerator="L4")
    assert (manager.accelerator, manager.idle_seconds, manager.max_units) == ("L4", 2, 5)
    assert (manager.save_variables, manager.exclude) == (False, ["*.tmp"])


def test_a_new_home_brings_its_own_file(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "config.json").write_text('{"provider": "local", "project": "theirs"}')
    with configured(tmp_path, '{"accelerator": "T4"}', project="mine") as manager:
        manager.home = tmp_path / "other"
        assert manager.status().provider == "local"
        assert (manager.accelerator, manager.project) == ("L4", "mine")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert configured(tmp_path, '{\r\n"project": "p"\r\n}\r\n', encoding).project == "p"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"project": }', "line 1 column 13"),
        ('{"provdier": "local"}', "Unknown setting 'provdier' in .* Did you mean provider"),
        ('{"idle_seconds": "soon"}', "idle_seconds in .* must be a number"),
        ('{"idle_seconds": true}', "idle_seconds in .* must be a number"),
        ('{"max_units": -1}', "above zero, not -1. See max_units in .*config.json"),
        ('{"version": "1"}', "Write the number 1, without quotes"),
        ('{"version": true}', "Write the number 1"),
        ('{"zzz": 1}', "Choose from accelerator, "),
        ('{"exclude": 5}', "exclude in .* must be a list in JSON"),
        ('{"project": "a", "project": "b"}', "'project' is set twice"),
        ("", "Correct or remove it"),  # A failed write must not quietly lift the limits.
        ("[]", "must hold an object"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(InvalidRequestError, match=message):
        configured(tmp_path, text, provider="local").start()


def test_a_newer_file_is_refused(tmp_path):
    with pytest.raises(NewerFormatError):
        configured(tmp_path, '{"version": 2, "something": "new"}')


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"colab_url": "http://example.com"}, "HTTPS or a loopback"),
        ({"drive_url": "http://127.0.0.1.example.com"}, "HTTPS or a loopback"),
        ({"notify": "https://a/topic\n"}, "with no spaces"),
        ({"store": "/some/folder"}, "Choose drive or drive-api"),
        ({"provider": "local", "store": "drive"}, "Choose a folder"),
        ({"provider": "local", "store": "s3://key:secret@b/x"}, "Write a bucket as"),
        ({"store": "gs://b/x"}, "is a URL"),
        ({"idle_seconds": True}, "idle_seconds must be a number"),
        ({"accelerator": "V100"}, "accelerator setting.* Choose from CPU, T4"),
        ({"checkpoint_seconds": 0}, "checkpoint_seconds must be a number above zero"),
        ({"exclude": ["[z-a]"]}, "pattern"),
        ({"idle": 5}, "Unknown setting 'idle'"),
    ],
)
def test_a_setting_that_cannot_work_stops_the_first_call(tmp_path, settings, message):
    with pytest.raises(InvalidRequestError, match=message):
        SessionManager(home=tmp_path, **settings).start()


@pytest.mark.parametrize("name", ["notify", "colab_url", "drive_url"])
@pytest.mark.parametrize(
    "address",
    [
        "s3cret",
        "ntfy.sh/s3cret",
        "http://ntfy.sh/s3cret",
        "https:///s3cret",
        "https://a:b/s3cret",
        "http://[s3cret",
    ],
)
def test_a_wrong_address_is_refused_and_not_repeated(tmp_path, name, address):
    with pytest.raises(InvalidRequestError, match=f"{name} must be.* HTTPS") as refusal:
        SessionManager(home=tmp_path, **{name: address}).start()
    assert "s3cret" not in str(refusal.value)


def test_the_manual_and_the_sample_name_real_settings():
    root, names = Path(__file__).parents[2], set(SessionManager.class_trait_names(config=True))
    manual = (root / "docs" / "reference" / "settings.md").read_text()
    assert {name for name in names if f"`{name}`" not in manual} == set()
    sample = (root / "jupyter-config" / "ipython_config.sample.py").read_text()
    for name, value in re.findall(r"c\.SessionManager\.(\w+) = (.*)", sample):
        assert getattr(SessionManager(), name) == ast.literal_eval(value)
