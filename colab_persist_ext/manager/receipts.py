"""The short plain-text lines with which a save or a restore ends."""

import time
from collections.abc import Iterator, Sequence

from colab_persist_ext.advice import remedy
from colab_persist_ext.checkpoints import Checkpoint
from colab_persist_ext.events import (
    Event,
    Notice,
    Receipt,
    format_age,
    format_bytes,
    format_count,
    format_duration,
    format_names,
    notice,
    warning,
)
from colab_persist_ext.protocol.records import Preparation, ProjectSave, Variables

_SAME_SAVE_SECONDS = 30


def saved(saves: Sequence[ProjectSave]) -> Iterator[Event]:
    lines = [
        f"Checkpoint {_summary(save.checkpoint, save.variables)}, {save.checkpoint.durability}."
        f"{_left_out(save.checkpoint)}"
        for save in saves
    ]
    yield Receipt("checkpoint", "\n".join(lines) or "Nothing to save.")
    for save in saves:
        yield from _stale(save.checkpoint)
        yield from skipped(save.variables, "saved", save.checkpoint.project)
        if save.growing:
            names = format_names(save.growing)
            text = f"Still being appended to, so saved without the very end: {names}."
            yield warning("growing", text)


def restored(preparation: Preparation, checkpoint: Checkpoint) -> Iterator[Event]:
    variables = preparation.variables
    text = f"Restored {_summary(checkpoint, variables)}, saved {format_age(checkpoint.created_at)}."
    if variables and variables.saved_at:
        older = checkpoint.created_at - variables.saved_at
        if checkpoint.kind == "timed" or older > _SAME_SAVE_SECONDS:
            text += f" The variables are {format_duration(older)} older than the files."
    if preparation.packages:
        text += f" Installed again: {format_names(preparation.packages)}."
    yield Receipt("restore", text + _left_out(checkpoint))
    yield from _stale(checkpoint)
    yield from skipped(variables, "restored", checkpoint.project)
    yield from (Notice(text, warning=True) for text in preparation.warnings)


def reloaded(variables: Variables, project: str) -> Iterator[Event]:
    """For a new kernel in a workspace that was already there."""
    if variables.names and variables.saved_at:
        then = format_duration(time.time() - variables.saved_at)
        count = format_count(len(variables.names), "variable")
        yield notice("new_kernel", f"This is a new kernel. It has the {count} saved {then} ago.")
    yield from skipped(variables, "restored", project)


def _summary(checkpoint: Checkpoint, variables: Variables | None) -> str:
    parts = [format_count(checkpoint.files, "file"), format_bytes(checkpoint.size)]
    if variables and variables.names:
        parts.append(format_count(len(variables.names), "variable"))
    return f"{checkpoint.snapshot} of {checkpoint.project!r} ({', '.join(parts)})"


def _left_out(checkpoint: Checkpoint) -> str:
    return f" Left out: {format_names(checkpoint.left_out)}." if checkpoint.left_out else ""


def _stale(checkpoint: Checkpoint) -> Iterator[Notice]:
    if checkpoint.stale:
        text = (
            f"{checkpoint.snapshot} is stale: it lacks the latest {format_names(checkpoint.stale)}."
        )
        yield warning("stale", text)


def skipped(variables: Variables | None, verb: str, project: str) -> Iterator[Notice]:
    if variables and variables.skipped:
        names: dict[str, list[str]] = {}
        for name, why in variables.skipped.items():
            names.setdefault(why, []).append(name)
        reasons = "; ".join(f"{', '.join(group)} ({why})" for why, group in names.items())
        kept = variables.unloaded and remedy(
            f"Checkpoints keep {format_names(variables.unloaded)} until you reuse or delete the "
            "name, and {} tries again.",
            "restart",
            project=project,
        )
        yield warning(f"variables_not_{verb}", f"Variables not {verb}: {reasons}.", kept)
