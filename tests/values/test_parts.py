"""One bad part costs only that part, and weights outlive whatever holds them."""

import pytest

from colab_persist_ext.errors import MissingPartError
from tests.values.test_namespace import contents

HOLDER = """
import numpy as np, threading
class Holder:
    def __init__(self, **parts): vars(self).update(parts)
"""


def test_a_lock_is_made_anew_and_any_other_bad_part_is_named(here, colab, tmp_path):
    here.run(
        HOLDER,
        """
        import queue, socket, subprocess
        net = Holder(weights=np.arange(3), guard=threading.Lock(), jobs=queue.Queue())
        net.guard.acquire(); net.jobs.put(7)
        writer = open("log", "w")
        trainer = Holder(net=net, callbacks=[0, Holder(writer=writer)], again=writer)
        child = subprocess.Popen("true"); child.wait()
        odd = {"thread": threading.Thread(), 3: (child, socket.socket(), memoryview(b"").release)}
        odd["shell"], odd["scope"] = get_ipython(), globals()
        del child, trainer.again
        """,
    )
    saved = here.save(tmp_path)
    assert saved.skipped == {"writer": "an open file cannot be copied"}
    assert saved.missing_parts == {
        "odd['thread']": "a thread cannot be copied",
        "odd[3][0]": "a process cannot be copied",
        "odd[3][1]": "a socket cannot be copied",
        "trainer.callbacks[1].writer": "an open file cannot be copied",
    }
    for _ in range(2):
        loaded = colab.reset().load(tmp_path)
        assert saved.missing_parts.items() <= loaded.missing_parts.items()
        colab.save(tmp_path)
    assert colab["trainer.net is net, net.guard.locked(), net.jobs.get()"] == [True, False, 7]
    assert colab["odd['shell'] is get_ipython(), odd['scope'] is globals()"] == [True, True]
    for use in ("writer.write('x')", "writer()", "writer[0]", "writer.__enter__()"):
        with pytest.raises(
            MissingPartError, match=r"^trainer.callbacks\[1\].writer was not .*file"
        ):
            colab.run(f"trainer.callbacks[1].{use}")


def test_a_part_that_does_not_load_comes_back_whole_where_it_can(here, colab, tmp_path):
    here.run(
        HOLDER,
        """
        import pathspec
        class Fussy(dict):
            def __setstate__(self, state): vars(self).update(state, lib=__import__("pathspec").util)
        rules = pathspec.PathSpec.from_lines("gitignore", ["*.tmp"])
        model = Holder(weights=np.arange(3), rules=rules, options=Fussy(rate=2))
        model.options.owner = model
        """,
    )
    here.save(tmp_path)
    loaded, missing = colab.load(tmp_path), "the module pathspec is not installed"
    assert loaded.skipped == dict.fromkeys(["pathspec", "rules"], missing)
    assert loaded.missing_parts == dict.fromkeys(["model.rules", "model.options"], missing)
    colab.run("model.weights += 1")
    colab.save(tmp_path)
    assert here.reset().load(tmp_path).skipped == {}
    assert here["model.weights.tolist(), model.rules is rules"] == [[1, 2, 3], True]
    assert here["rules.match_file('a.tmp'), model.options, model.options.owner is model"] == [
        *(True, {"rate": 2}, True)
    ]


@pytest.mark.parametrize(
    "flaw",
    [
        "def __getstate__(self): raise TypeError('no')",
        "def __setstate__(self, state): raise TypeError('no')",
        "def __reduce__(self): return Net, (1, 2), vars(self)",
        "def __init__(self):\n    for _ in range(99_999): self.chain = [vars(self).get('chain')]",
    ],
)
def test_weights_outlive_what_holds_them(here, twin, tmp_path, flaw):
    here.run(HOLDER, f"class Net:\n  {flaw}", "model = Net(); model.layers = [{'w': np.ones(2)}]")
    here.save(tmp_path)
    for _ in range(2):
        loaded = twin.reset().load(tmp_path)
        assert "model" not in loaded.names
        assert twin["colab_salvage['model'][\"layers[0]['w']\"].tolist()"] == [1, 1]
        twin.save(tmp_path)


def test_the_weights_of_a_part_are_kept_under_its_path(here, twin, tmp_path):
    here.run(
        HOLDER, "class Net(Holder):\n  __reduce__ = None", "run = Holder(net=Net(w=np.ones(1)))"
    )
    assert here.save(tmp_path).salvaged == twin.load(tmp_path).salvaged == ("run.net",)
    assert twin["colab_salvage['run.net']['w'].tolist()"] == [1]


def test_a_secret_costs_only_the_text_that_holds_it(here, twin, tmp_path):
    here.run(
        HOLDER,
        """
        import pathlib
        key = "hunter2-key"
        run = Holder(rate=2, args=Holder(token=key), folder=pathlib.Path(key))
        run.by_key = {key: open("log", "w")}
        """,
    )
    saved = here.save(tmp_path, secrets=["hunter2-key"])
    assert {"run.folder", "run.by_key['…']"} < saved.missing_parts.keys()
    assert not any(b"hunter2" in data for data in contents(tmp_path).values())
    twin.load(tmp_path)
    assert twin["run.rate"] == 2
    with pytest.raises(MissingPartError, match="it holds a secret"):
        twin.run("f'Bearer {run.args.token}'")


def test_what_a_class_drops_by_its_own_pickling_is_named(here, twin, tmp_path):
    here.run(
        HOLDER,
        """
        class Dropping(Holder):
            def __getstate__(self): return {"kept": self.kept, "table": None}
        class Mending(Dropping):
            def __setstate__(self, state): vars(self).update(state, moment=1, table=1)
        class Base(Holder):
            def __reduce__(self): return Holder, (), vars(self)
        all = [kind(kept=1, moment=1, table=1, _cache=1) for kind in (Dropping, Mending, Base)]
        """,
    )
    here.save(tmp_path)
    assert twin.load(tmp_path).caveats == {
        "all[0]": "its own pickling leaves out moment, table",
        "all[2]": "its own pickling turns a Base into a Holder",
    }


def test_pickling_code_sees_a_copy_and_what_it_leaves_alone_stays_shared(here, twin, tmp_path):
    here.run(
        HOLDER,
        """
        class Packing(Holder):
            def __getstate__(self):
                self.options["rate"] = str(self.options["rate"])
                return vars(self)
            def __setstate__(self, state):
                vars(self).update(state)
                self.options["rate"] = float(self.options["rate"].lower())
        log, peer = [], Holder(n=1)
        packing = Packing(log=log, options={"rate": 0.5, "peer": peer}); packing.me = packing
        """,
    )
    here.save(tmp_path)
    assert twin.load(tmp_path).skipped == {}
    same = "packing.log is log, packing.options['peer'] is peer, packing.me is packing"
    for notebook in (here, twin):
        assert notebook[f"packing.options['rate'], {same}"] == [0.5, True, True, True]


def test_long_plain_containers_keep_their_items_and_stay_shared(here, colab, tmp_path):
    here.run("""
        vocabulary = {str(n): n for n in range(5000)} | {"/": None, "nan": float("inf")}
        merges, rows = [("a", n) for n in range(5000)], [[n] for n in range(5000)]
        log = ["hunter2-key", *map(str, range(5000))]
        both = [vocabulary, merges, merges, rows[0]]
    """)
    assert here.save(tmp_path, secrets=["hunter2-key"]).missing_parts.keys() == {"log[0]"}
    colab.load(tmp_path)
    assert colab["both[0] is vocabulary, both[1] is both[2] is merges, both[3] is rows[0]"] == [
        *(True, True, True)
    ]
    look = "repr((vocabulary, merges, rows, log[1:]))"
    assert colab[look] == here[look]
