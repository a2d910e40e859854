"""Restoring onto a disk that holds less than a runtime's. tests/test_windows.py has a real one."""

import pytest

from colab_persist_ext.checkpoints.restoring.file_systems import FileSystem
from colab_persist_ext.checkpoints.restoring.fitting import FittedRepository
from tests.checkpoints.trees import contents, write

WINDOWS = FileSystem(windows_names=True, unicode_names=True, folds_case=True, has_links=False)
MACOS = FileSystem(unicode_names=True, folds_case=True, folds_accents=True)
NAMES = ["A.txt", "a.txt", "Data/x", "data/y", "q?/z", "ok/aux.py", "e\u0301", "\u00e9", "\udcff"]


@pytest.mark.parametrize(
    ("disk", "lost"),
    [
        (FileSystem(), []),
        (WINDOWS, ["a.txt", "data/y", "q?/z", "ok/aux.py", "\udcff", "link"]),
        (MACOS, ["a.txt", "data/y", "\u00e9", "\udcff"]),
    ],
)
def test_what_fits_is_restored_and_the_rest_is_named(workspace, tmp_path, disk, lost):
    write(workspace.root, {name: ascii(name) for name in NAMES})
    (workspace.root / "link").symlink_to("A.txt")
    snapshot, target = workspace.save("manual").checkpoint.snapshot, tmp_path / "target"
    fitted = FittedRepository(
        workspace.repository.store, workspace.repository.project, target, disk
    )
    fitted.restore("latest", target)
    assert contents(target) == {k: v for k, v in contents(workspace.root).items() if k not in lost}
    assert (target / "link").is_symlink() == ("link" not in lost)
    assert len(fitted.warnings(snapshot)) == bool(lost)
    for warning in fitted.warnings(snapshot):
        assert "a.txt (the same name as A.txt), data (the same name as Data)" in warning
        assert warning.encode().count(b"(") == len(lost)


def test_the_twin_that_is_already_there_keeps_its_place(tmp_path):
    write(tmp_path, {"a.txt": ""})
    assert list(WINDOWS.misfits(tmp_path, ["A.txt", "a.txt"])) == ["A.txt"]


def test_a_disk_is_tried_without_a_trace(tmp_path):
    assert FileSystem.at(tmp_path / "not" / "yet").has_links
    assert list(tmp_path.iterdir()) == []
