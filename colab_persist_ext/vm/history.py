"""A project's list of checkpoints, as read by whichever side can reach the store."""

from collections.abc import Callable
from dataclasses import dataclass

from colab_persist_ext.checkpoints import Checkpoint, Pruned, Repository, Verification
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import Listener, ignore
from colab_persist_ext.vm.records import PENDING


@dataclass(frozen=True)
class History:
    """Whole checkpoints, newest first.

    `passed_over` says why others are not whole. Several `heads` mean that two computers saved
    apart. `last_known` means that the store was out of reach, and the list is the ledger's.
    """

    project: str
    checkpoints: tuple[Checkpoint, ...]
    passed_over: tuple[str, ...] = ()
    heads: tuple[str, ...] = ()
    verification: Verification | None = None
    pruned: Pruned | None = None
    last_known: bool = False


def survey(
    repository: Repository,
    stamp: Callable[[Checkpoint], Checkpoint],
    verify: bool = False,
    prune: bool = False,
    listener: Listener = ignore,
) -> History:
    """`stamp` adds the durability, and only what is behind a durable checkpoint is pruned."""
    verification = repository.verify(listener) if verify else None
    listing, pruned = repository.listing(), None
    if prune:
        damaged = (
            {reason.partition(":")[0] for reason in verification.damaged} if verification else ()
        )
        sound = [stamp(found) for found in listing.checkpoints if found.snapshot not in damaged]
        anchor = next((found.snapshot for found in sound if found.durability != PENDING), None)
        pruned = repository.prune(anchor) if anchor else Pruned(0, 0)
        listing = repository.listing()
    checkpoints = tuple(map(stamp, listing.checkpoints))
    return History(
        repository.project, checkpoints, listing.passed_over, listing.heads, verification, pruned
    )


def wrong_store(project: str, other: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"Project {project!r} has its checkpoints in the {other} store, and the two Drive stores "
        f"do not share them. Set store to {other!r}, or use another project name."
    )
