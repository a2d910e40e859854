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
    format_durability,
    format_duration,
    format_names,
    format_reasons,
    notice,
    warning,
)
from colab_persist_ext.protocol.records import Preparation, ProjectSave, Variables

_SAME_SAVE_SECONDS = 30
_NOTABLE_BYTES = 1 << 20


def saved(saves: Sequence[ProjectSave]) -> Iterator[Event]:
    lines = [
        f"Checkpoint {_summary(save.checkpoint, save.variables)}, "
        f"{format_durability(save.checkpoint.durability)}.{_left_out(save.checkpoint)}"
        for save in saves
    ]
    yield Receipt("checkpoint", "\n".join(lines) or "Nothing to save.")
    for save in saves:
        yield from _stale(save.checkpoint)
        yield from skipped(save.variables, "saved", save.checkpoint.project)
        yield from _dependencies(save.variables)
        if save.growing:
            names = format_names(save.growing)
            text = f"Still being appended to, so saved without the very end: {names}."
            yield warning("growing", text)


def restored(preparation: Preparation, checkpoint: Checkpoint) -> Iterator[Event]:
    variables = preparation.variables
    text = f"Restored {_summary(checkpoint, variables)}, saved {format_age(checkpoint.created_at)}."
    if variables and variables.saved_at:
        older = checkpoint.created_at - variables.saved_at
        if older > _SAME_SAVE_SECONDS:
            text += f" The variables are {format_duration(older)} older than the files."
    if variables and variables.settings:
        text += f" Also back: {format_names(variables.settings)}."
    if preparation.files_elsewhere:
        text += f" Back under /content: {format_names(preparation.files_elsewhere)}."
    if preparation.packages:
        text += f" Installed again: {format_names(preparation.packages)}."
    yield Receipt("restore", text + _left_out(checkpoint))
    yield from _stale(checkpoint)
    yield from _unfinished(variables or Variables())
    yield from skipped(variables, "restored", checkpoint.project)
    yield from (Notice(text, warning=True) for text in preparation.warnings)


def reloaded(variables: Variables, project: str) -> Iterator[Event]:
    """For a new kernel in a workspace that was already there."""
    if variables.names and variables.saved_at:
        then = format_duration(time.time() - variables.saved_at)
        count = format_count(len(variables.names), "variable")
        yield notice("new_kernel", f"This is a new kernel. It has the {count} saved {then} ago.")
    yield from _unfinished(variables)
    yield from skipped(variables, "restored", project)


def _unfinished(variables: Variables) -> Iterator[Notice]:
    """Which cells' work is not all back."""
    saved_at, lines = variables.saved_at or 0, []
    if finished := [m for m in variables.newer_cells if m.ended_at and m.began_at > saved_at]:
        names = format_names([f"`{mark.label}`" for mark in finished])
        lines.append(f"The variables lack the work of these cells, so run them again: {names}.")
    for mark in variables.newer_cells:
        is_partly_back = variables.during_cell and mark.began_at <= saved_at
        if mark not in finished:
            fate = "had finished" if mark.ended_at else "was cut off"
            how_far = (
                f"{format_duration(saved_at - mark.began_at)} into it"
                if is_partly_back
                else "before it"
            )
            lines.append(f"The cell `{mark.label}` {fate}, and the variables are from {how_far}.")
    if lines:
        yield warning("cells_unsaved", *lines)
    if variables.running_locals:
        function, _, local = variables.running_locals[0].rpartition(".")
        yield notice(
            "running_locals",
            f"The locals of the functions that were running are back too "
            f"({format_names(variables.running_locals)}), "
            f"as in colab_locals[{function!r}][{local!r}].",
        )


def _dependencies(variables: Variables | None) -> Iterator[Notice]:
    if variables and variables.from_hub:
        sizes = [f"{name} ({format_bytes(size)})" for name, size in variables.from_hub.items()]
        yield notice(
            "depends_on_hub",
            f"Frozen weights of {format_names(sizes)} are not in the checkpoint. A resume "
            "downloads them from the Hugging Face Hub.",
            remedy("{} stores them too.", "SessionManager", refer_to_hub=False),
        )
    if variables and variables.doubtful:
        reasons = format_reasons(variables.doubtful)
        text = f"These variables were saved, but failed a trial load: {reasons}."
        yield warning("variables_doubtful", text, "Write what you need of them to a file.")


def _summary(checkpoint: Checkpoint, variables: Variables | None) -> str:
    parts = [format_count(checkpoint.files, "file"), format_bytes(checkpoint.size)]
    if variables and variables.names:
        size = f" of {format_bytes(variables.size)}" if variables.size else ""
        parts.append(format_count(len(variables.names), "variable") + size)
    elif checkpoint.session_size > _NOTABLE_BYTES:
        parts.append(f"a session of {format_bytes(checkpoint.session_size)}")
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
    """What did not make it, in whole or in part. `verb` is "saved" or "restored"."""
    if variables is None:
        return
    if variables.skipped:
        reasons = format_reasons(variables.skipped, most=len(variables.skipped))
        kept = variables.unloaded and remedy(
            f"Checkpoints keep {format_names(variables.unloaded)} until you reuse or delete the "
            "name, and {} tries again.",
            "restart",
            project=project,
        )
        yield warning(f"variables_not_{verb}", f"Variables not {verb}: {reasons}.", kept)
    if variables.missing_parts:
        yield warning(
            f"parts_not_{verb}",
            f"Parts not {verb}: {format_reasons(variables.missing_parts)}.",
            f"Each {'will be' if verb == 'saved' else 'is'} a placeholder that raises when used.",
        )
    if variables.salvaged:
        yield notice(
            "salvaged",
            f"The tensors and arrays of {format_names(variables.salvaged)} are kept. "
            f"{'After a resume they are' if verb == 'saved' else 'They are'} in "
            f"colab_salvage[{variables.salvaged[0]!r}], by name.",
        )
    if variables.caveats:
        yield warning("may_differ", f"May not be as it was: {format_reasons(variables.caveats)}.")
