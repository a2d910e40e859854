"""A file that a value leans on is saved with it, or is named at the save."""

import pytest

from tests.libraries.test_recipes import require
from tests.support.sites import printed

pytestmark = pytest.mark.slow

MAPS = """
import numpy as np, tempfile
from numpy.lib.format import open_memmap
names = "f.npy", ".cache/f.npy", f"{tempfile.gettempdir()}/f.npy"
__import__("os").mkdir(".cache")
maps = [open_memmap(name, "w+", "i4", (2, 3)) for name in names]
columns = [np.asarray(each)[:, 1] for each in maps]
private = np.load("f.npy", mmap_mode="c")
for each in maps: each[0] = 1
private[1] = 9
del names
"""
LOOK = "print(*(np.load(each.filename).ravel().tolist() for each in maps), private[1].tolist())"


def test_writes_to_a_mapped_array_reach_its_file_on_each_runtime(local, events):
    manager = local.manager()
    manager.run_cell(MAPS)
    manager.save()
    manager.run_cell("for each in maps: each[0, 0] = 2", stop=True, listener=events)
    manager.run_cell("for each in columns: each[1] = 3", stop=True, listener=events)
    assert printed(manager, LOOK) == "[2, 1, 1, 0, 3, 0] " * 3 + "[9, 9, 9]\n"
    assert "May not" not in events.told


def test_a_path_that_leads_nowhere_on_the_next_runtime_is_named(local, events):
    code = """
import os, pathlib, tempfile
class Images:
    def __init__(self, root): self.root = root; (pathlib.Path(root) / "a.png").touch()
scratch, kept = Images(tempfile.mkdtemp()), Images(os.getcwd())
unused, library = tempfile.mkdtemp(), os.__file__
"""
    local.manager().run_cell(code, stop=True, listener=events)
    (line,) = [line for line in events.told.splitlines() if "May not" in line]
    assert line.startswith("May not be as it was: scratch (it names /")
    assert line.count("it names") == 1


def test_a_dataset_is_fetched_with_its_rows_or_said_to_be_too_large(local, events):
    require("import datasets")
    code = """
import datasets
open("rows.csv", "w").write("n\\n" + "1\\n" * 200_000)
ds = datasets.load_dataset("csv", data_files="rows.csv", split="train")
ds = ds.map(lambda rows: {"m": [n + 1 for n in rows["n"]]}, batched=True)
holder = {"rate": 2, "ds": ds}
"""
    manager = local.manager(max_variables_gib=0.001)
    fetched = manager.run_cell(code, outputs=["ds"], stop=True, listener=events).variables["ds"]
    assert fetched[-1] == {"n": 1, "m": 2}
    assert not fetched.cache_files[0]["filename"].startswith(str(local.home))
    assert "which is too large to be saved with it" in events.told
    manager.run_cell("assert holder['rate'] == 2", listener=events)
    assert "Parts not restored: ds._data (FileNotFoundError" in events.told
