"""Files are listed and fetched with no runtime up, and results come back before a release."""

import os
import random
import shutil
from pathlib import Path

from colab_persist_ext.checkpoints import FolderStore
from colab_persist_ext.presentation.tables import Table
from colab_persist_ext.protocol import files
from tests.promises import evidence

SCRIPT = """
import os, random
os.makedirs("outputs/deep")
for name in ("a.png", "b.png", "c.txt", "deep/d.png"):
    open(f"outputs/{name}", "w").write(name)
open("weights.bin", "wb").write(random.Random(0).randbytes(9_000_000))
"""


def names(ran):
    return [file["path"] + "/" * file["is_folder"] for file in ran.json["files"]]


def test_results_come_back_and_the_rest_is_read_from_the_checkpoint(command, local, monkeypatch):
    Path("make.py").write_text(SCRIPT)
    ran = command(local, "run make.py --json --fetch outputs/*.png --fetch nothing/*")
    assert ran.json["files"] == [os.path.abspath(f"outputs/{name}.png") for name in "ab"]
    assert "nothing/* was not fetched" in ran.err
    assert local.machines() == []

    assert names(command(local, "ls --json")) == ["make.py", "outputs/", "weights.bin"]
    assert names(command(local, "ls --json outputs/*.txt")) == ["outputs/c.txt"]
    assert names(command(local, "ls --json **/d.png")) == ["outputs/deep/d.png"]
    assert names(command(local, "ls --json weights.bin")) == ["weights.bin"]
    assert "has no 'absent'" in command(local, "ls absent").err

    sizes, read = [], FolderStore.read
    monkeypatch.setattr(FolderStore, "read", lambda *a: sizes.append(len(data := read(*a))) or data)
    assert "from checkpoint" in command(local, "get outputs/**/*.png plots").out
    assert (Path("plots/deep/d.png").read_text(), Path("plots/c.txt").exists()) == (
        "deep/d.png",
        False,
    )
    assert 0 < sum(sizes) < 1_000_000

    monkeypatch.setattr(files, "BATCH_BYTES", 1_234_567)
    command(local, "get weights.bin")
    assert Path("weights.bin").read_bytes() == random.Random(0).randbytes(9_000_000)
    assert local.machines() == []


def test_put_takes_globs_and_get_an_earlier_checkpoint(command, local, events):
    for name in ("a.csv", "b.csv"):
        Path(name).write_text("old")
    manager = local.manager()
    manager.start()
    assert command(local, "put a.csv b.csv").code == command(local, "put *.csv data").code == 0
    assert names(command(local, "ls --json **/*.csv")) == [
        "a.csv",
        "b.csv",
        "data/a.csv",
        "data/b.csv",
    ]
    (first,) = manager.save()
    result = manager.run_cell("open('a.csv', 'w').write('new')", fetch=["a.csv"])
    assert [Path(path).read_text() for path in result.files] == ["new"]
    command(local, "get a.csv then.csv --at", first.snapshot[:5])
    assert Path("then.csv").read_text() == "old"

    undo = manager.restore(first.snapshot, replace=True, listener=events).undo
    assert f"snapshot={undo!r}" in events.told
    manager.restore(undo, replace=True)
    manager.run_cell("assert open('a.csv').read() == 'new'")


def test_with_the_mount_the_ledger_lists_and_a_synced_folder_reads(command, cloud, tmp_path):
    Path("make.py").write_text(SCRIPT)
    command(cloud, "run make.py")
    ran = command(cloud, "ls outputs --json")
    assert ran.json["last_known"]
    assert names(ran)[:4] == ["outputs/a.png", "outputs/b.png", "outputs/c.txt", "outputs/deep/"]
    refusal = command(cloud, "get outputs/c.txt").err
    assert "colab-persist start --cpu" in refusal
    assert "COLAB_PERSIST_DRIVE_FOLDER" in refusal

    shutil.copytree(
        evidence.repository(cloud.colab).store.root, tmp_path / "My Drive/colab-persist"
    )
    assert command(cloud, "get outputs/c.txt", drive_folder=tmp_path / "My Drive").code == 0
    assert (Path("c.txt").read_text(), cloud.machines()) == ("c.txt", [])


def test_a_table_keeps_text_as_text():
    table = Table(("A", "B"), [("<b>", "<i>")], "<u>", ["<s>"], beneath=("B",))
    assert all(f"&lt;{tag}&gt;" in table.html for tag in "bius")
    assert table.text == "<u>\nA    B\n<b>  <i>\n<s>"
