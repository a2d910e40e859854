"""Any tree, through any history of edits, saves, restores and prunes, comes back exactly."""

import os
import random
import shutil
import time

import pytest

from colab_persist_ext.checkpoints.upkeep import compaction
from tests.checkpoints.trees import KIB, picture, walk

NAMES = ["a", "a.b", "a-b", "a b", "B", "é", "\n", '"', "\\", os.fsdecode(b"\xe9"), "*", "-", "~"]


def content(rng):
    size = rng.choices([0, 1, 300, 70 * KIB, 700 * KIB], [2, 2, 8, 3, 1])[0]
    unit = rng.choice([b"\0", b"text ", random.Random(rng.randrange(4)).randbytes(size + 1)])
    return (unit * (size // len(unit) + 1))[:size]


def remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def edit(rng, root):
    real = sorted(path for path in walk(root) if not path.is_symlink())
    files = [path for path in real if path.is_file()]
    place = rng.choice([root, *(path for path in real if path.is_dir())]) / rng.choice(NAMES)
    action = rng.choice(["create", "create", "mkdir", "link", "remove", "splice", "move", "touch"])
    if action == "splice" and files:
        path = rng.choice(files)
        data = path.read_bytes()
        start, end = sorted(rng.randint(0, len(data)) for _ in range(2))
        path.write_bytes(data[:start] + content(rng) + data[end:])
    elif action == "move" and files and not os.path.lexists(place):
        rng.choice(files).rename(place)
    elif action == "touch" and real:
        path = rng.choice(real)
        path.chmod(0o700 | rng.randrange(0o100))
        os.utime(path, ns=(0, rng.randrange(2 * 10**18)))
    else:
        remove(place)
        if action == "mkdir":
            place.mkdir()
        elif action == "link":
            place.symlink_to(rng.choice(["..", "/", *NAMES]))
        elif action != "remove":
            place.write_bytes(content(rng))


@pytest.mark.parametrize("seed", range(12))
def test_every_listed_checkpoint_restores_exactly(site, small_packs, monkeypatch, seed):
    monkeypatch.setattr(compaction, "_MAX_SMALL_PACKS", 4)
    rng, machine, pictures, manual, pruned = random.Random(seed), "0", {}, set(), 0
    workspace = site.workspace(machine)
    for step in range(1, 41):
        for _ in range(rng.choice([0, 1, 3, 6])):
            edit(rng, workspace.root)
        changed = workspace.has_changes()
        kind = rng.choices(["timed", "final", "manual"], [8, 2, 1])[0]
        saved = workspace.save(kind)
        assert saved.created == changed or kind == "manual" or step == 1
        assert not workspace.has_changes()
        snapshot = saved.checkpoint.snapshot
        assert pictures.setdefault(snapshot, picture(workspace.root)) == picture(workspace.root)
        if kind == "manual":
            manual.add(snapshot)

        listing = workspace.repository.listing()
        assert (listing.heads, listing.passed_over) == ((snapshot,), ())
        chosen = rng.choice(listing.checkpoints).snapshot
        event = rng.choice(["new process", "new machine", "rollback", "prune", "none", "none"])
        if event == "prune" or step == 40:
            anchor = snapshot if step == 40 else chosen
            pruned += workspace.repository.prune(anchor, now=time.time() + 7200).checkpoints
        elif event == "new process":
            workspace = site.workspace(machine)
        elif event == "new machine":
            workspace = site.workspace(machine := str(step))
            workspace.restore()
            assert picture(workspace.root) == pictures[snapshot]
        elif event == "rollback":
            workspace.restore(chosen, replace=True)
            assert picture(workspace.root) == pictures[chosen]

    remaining = {checkpoint.snapshot for checkpoint in site.repository().listing().checkpoints}
    assert pruned
    assert manual <= remaining
    for snapshot in remaining:
        assert site.picture(snapshot) == pictures[snapshot]
