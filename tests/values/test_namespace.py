"""Whole namespaces: what stays shared, what is left out, and how the folder holds up."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from colab_persist_ext.errors import CheckpointError, NewerFormatError
from colab_persist_ext.vm.values import NamespaceReport
from tests.values.notebooks import Notebook

SAMPLE = Path(__file__).with_name("samples") / "namespace-v1"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_the_users_names_are_saved(here, colab, tmp_path):
    assert colab.load(tmp_path / "absent") == NamespaceReport((), {}, None)
    here.run("import xml.sax.saxutils, os.path as paths", "_mine = 1", "_mine + 1")
    saved = here.save(tmp_path)
    assert (saved.names, saved.skipped) == (("_mine", "paths", "xml"), {})
    assert colab.load(tmp_path) == saved
    assert colab["xml.sax.saxutils.escape('<')"] == "&lt;"


def test_shared_references_stay_shared(here, colab, tmp_path):
    here.run("""
        import numpy as np, os
        from os import environ
        a = {"log": [], "seen": {1}}; b = [a["log"], a["seen"]]; alias = b
        left, right = [], []; left.append(right); right.append(left)
        grid = np.zeros((40, 40)); corner = grid[:2, ::-1].T; batches = [grid[1]]
    """)
    here.save(tmp_path)
    colab.load(tmp_path)
    colab.save(tmp_path)
    here.reset().load(tmp_path)
    here.run("corner[0, 1] = 7")
    shared = "a['log'] is b[0], a['seen'] is b[1], alias is b, left[0] is right, right[0] is left"
    assert here[f"{shared}, environ is os.environ"] == [True] * 6
    assert here["grid[1, -1], batches[0][-1], grid.sum()"] == [7, 7, 7]


def test_frames_that_share_until_written_come_back_apart(here, tmp_path):
    here.run("import pandas as pd\na = pd.DataFrame({'n': [1], 's': ['x']}); b = a[['n', 's']]")
    here.save(tmp_path)
    here.reset().load(tmp_path)
    here.run("a.loc[0, 'n'] = 2; a.loc[0, 's'] = 'y'")
    assert here["b.values.tolist()"] == [[1, "x"]]


def test_random_numbers_go_on_where_they_stopped(here, colab, tmp_path):
    here.run("import numpy as np\nfrom random import random\nnp.random.normal()")
    here.save(tmp_path)
    colab.load(tmp_path)
    draw = "random(), __import__('random').random(), np.random.normal()"
    assert colab[draw] == here[draw]


def test_what_cannot_be_saved_costs_nothing_else(here, twin, tmp_path):
    here.run("""
        good = [1]
        file = open("notes.txt", "w"); file.write("kept"); file.flush()
        holder = [good, file]
        numbers = (n for n in good)
        def use(): return file
        class Once:
            def __reduce__(self):
                self.used = not hasattr(self, "used") or 1 / 0
                return list, ([good],)
        once = Once()
    """)
    saved = here.save(tmp_path)
    assert saved.skipped == {
        "file": "an open file cannot be copied",
        "numbers": "a running generator cannot be copied",
    }
    assert twin.load(tmp_path).skipped == saved.skipped
    assert saved.names == ("Once", "good", "holder", "once", "use")
    assert saved.missing_parts == {"holder[1]": "an open file cannot be copied"}
    assert twin["holder[0] is once[0] is good"]
    assert (here.folder / "notes.txt").read_text() == "kept"


def test_what_cannot_be_loaded_costs_nothing_else(here, colab, tmp_path):
    here.run("""
        import pathspec
        exec("def made(): pass")
        shared = []
        a_broken = [shared, pathspec.PathSpec([])]; also_broken = [a_broken]; fine = [shared]
    """)
    assert here.save(tmp_path).skipped == {}
    loaded = colab.load(tmp_path)
    assert "bytecode cannot cross" in loaded.skipped.pop("made")
    missing = "the module pathspec is not installed"
    assert loaded.skipped == {"pathspec": missing}
    assert loaded.missing_parts == {"a_broken[1]": missing}
    assert colab["fine[0] is shared is also_broken[0][0]"]


def test_loading_may_use_a_variable_that_comes_later(here, twin, tmp_path):
    here.run("""
        class Scaled:
            def __getstate__(self): return 2
            def __setstate__(self, state): self.size = state * zoom
        a, zoom = Scaled(), 3
    """)
    here.save(tmp_path)
    assert twin.load(tmp_path).skipped == {}
    assert twin["a.size"] == 6


def test_secrets_never_reach_the_folder(here, tmp_path):
    here.run("""
        import numpy as np
        key = "hunter2-é"
        header = {"auth": [f"Bearer {key}"]}; raw = key.encode(); text = np.array([key] * 999)
        across_windows = np.frombuffer(bytes(2**20 - 3) + raw, "u1")
        def literal(): return "hunter2-é"
        def default(k=key): pass
        def by_name(): return key
        class Loud:
            def __reduce__(self): raise ValueError(key)
        loud = Loud()
    """)
    saved = here.save(tmp_path, secrets=["", "hunter2-é"])
    assert saved.names == ("Loud", "by_name", "default", "header", "np")
    assert saved.missing_parts.keys() == {"default.__defaults__[0]", "header['auth'][0]"}
    assert set(saved.skipped.values()) == {"it holds a secret"}
    assert not any(b"hunter2" in data for data in contents(tmp_path).values())


def test_the_limit_leaves_out_the_largest(here, tmp_path):
    here.run("""
        import numpy as np
        huge = np.zeros(200_000, "u1"); head = huge[:10]
        large = np.zeros(70_000, "u1"); medium = np.zeros(60_000, "u1"); alias = [medium]
    """)
    saved = here.save(tmp_path, max_bytes=100 * 1024)
    assert saved.names == ("alias", "head", "medium", "np")
    assert saved.skipped == {
        "huge": "it is larger than the limit of 100.0 KiB",
        "large": "the total would pass the limit of 100.0 KiB",
    }


def test_unchanged_data_stays_raw_and_is_not_written_again(here, tmp_path):
    here.run("import numpy as np\ndata = np.full(9000, 65, 'u1'); gone = b'B' * 9000")
    here.save(tmp_path)
    [path] = [path for path, data in contents(tmp_path).items() if b"A" * 9000 in data]
    written = path.stat()
    here.run("del gone; added = np.ones(3, 'u1')")
    here.save(tmp_path)
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)
    assert not any(b"B" * 9000 in data for data in contents(tmp_path).values())


@pytest.mark.parametrize(
    ("on_limit", "failure"), [("SIG_IGN", CheckpointError), ("SIG_DFL", EOFError)]
)
def test_a_full_disk_or_a_crash_keeps_the_previous_save(here, tmp_path, on_limit, failure):
    folder = tmp_path / "variables"
    with Notebook(sys.executable, tmp_path) as doomed:
        doomed.run("a = 1")
        before = doomed.save(folder)
        doomed.run(f"""
            import resource, signal
            a, big = 2, bytes(200_000)
            signal.signal(signal.SIGXFSZ, signal.{on_limit})
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        """)
        with pytest.raises(failure):
            doomed.save(folder)
    assert here.load(folder) == before
    assert here["a"] == 1


def test_a_damaged_record_costs_one_variable(here, twin, tmp_path):
    here.run("a, b = 'damage me', 2")
    here.save(tmp_path)
    [path] = [path for path, data in contents(tmp_path).items() if b"damage me" in data]
    path.write_bytes(b"")
    loaded = twin.load(tmp_path)
    assert (loaded.names, loaded.skipped) == (("b",), {"a": "its data is missing or cut short"})


def test_a_damaged_manifest_is_reported_and_can_be_replaced(here, tmp_path):
    (tmp_path / "manifest.json").write_text('{"version": 1}')
    with pytest.raises(CheckpointError, match="cannot be read"):
        here.load(tmp_path)
    assert here.save(tmp_path) == here.load(tmp_path)


def test_a_newer_format_is_refused_and_left_alone(here, tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 4}))
    before = contents(tmp_path)
    for operation in (here.load, here.save):
        with pytest.raises(NewerFormatError, match=r"format 4.*Upgrade"):
            operation(tmp_path)
    assert contents(tmp_path) == before


def test_the_version_1_sample_loads(here, colab):
    for notebook in (here, colab):
        assert notebook.load(SAMPLE).skipped == {}
        assert notebook["repr(run)"] == "Run(losses=[3, 1], stage=<Stage.A: 1>, best=Best(step=1))"
        assert notebook["run.score(), history is run.losses, double(4)"] == [2, True, 8]
        assert notebook["int(grid.sum()), np.shares_memory(grid, row)"] == [179700, True]
        assert notebook["table.to_csv(header=False)"] == "0,2024-01-01 00:00:00+09:00,a,text\n"
