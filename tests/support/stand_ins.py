"""Replaces parts of the product for a while, and sees to it that the real ones come back."""

from contextlib import contextmanager

import pytest


@contextmanager
def stand_ins():
    """Yields a `setattr`.

    A patch laid over one of these must be undone first. Otherwise it would put the stand-in back,
    and fail whichever later test needs the real thing.
    """
    placed = {}

    def place(owner, name, stand_in):
        patches.setattr(owner, name, stand_in)
        placed[owner, name] = stand_in

    with pytest.MonkeyPatch.context() as patches:
        yield place
        covered = [name for (owner, name), ours in placed.items() if vars(owner)[name] is not ours]
        assert not covered, f"Undo the other patches of {covered} before these stand-ins end."
