"""A project's list of checkpoints, as read by whichever side can reach the store."""

from collections.abc import Callable

from colab_persist_ext.advice import Advice
from colab_persist_ext.checkpoints import Checkpoint, Pruned, Repository, Restored
from colab_persist_ext.events import Listener, ignore
from colab_persist_ext.protocol.records import PENDING, History


def list_history(
    repository: Repository,
    stamp: Callable[[Checkpoint], Checkpoint],
    verify: bool = False,
    prune: bool = False,
    listener: Listener = ignore,
) -> History:
    """`stamp` adds the durability, which decides what a prune may take."""
    verification = repository.verify(listener) if verify else None
    listing, pruned = repository.listing(), None
    if prune:
        damaged = verification.damaged_ids if verification else ()
        sound = [stamp(found) for found in listing.checkpoints if found.snapshot not in damaged]
        anchor = next((found.snapshot for found in sound if found.durability != PENDING), None)
        pruned = repository.prune(anchor) if anchor else Pruned(0, 0)
        if needed := repository.shortfall():
            pending = [found.snapshot for found in sound if found.durability == PENDING]
            more = repository.make_room(needed, pending)
            pruned = Pruned(pruned.checkpoints + more.checkpoints, pruned.bytes + more.bytes)
        listing = repository.listing()
    checkpoints = tuple(map(stamp, listing.checkpoints))
    return History(
        repository.project, checkpoints, listing.passed_over, listing.heads, verification, pruned
    )


def passed_over(restored: Restored) -> tuple[str, ...]:
    texts = (f"Passed over checkpoint {reason}" for reason in restored.passed_over)
    return tuple(Advice(text, kind="passed_over") for text in texts)
