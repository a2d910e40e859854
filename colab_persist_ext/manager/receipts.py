"""The short plain-text lines with which a save or a restore ends."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.checkpoints import Checkpoint
from colab_persist_ext.events import (
    Event,
    Listener,
    Notice,
    Receipt,
    StageEnded,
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


class CutOff(NamedTuple):
    """A cell or a job that can be resumed. `standing` says how far its loop had come, if known."""

    id: str
    label: str
    standing: str


def saved(saves: Sequence[ProjectSave]) -> Iterator[Event]:
    lines = [
        f"Checkpoint {_summary(save.checkpoint, save.variables)}, "
        f"{format_durability(save.checkpoint.durability)}.{_left_out(save.checkpoint)}"
        for save in saves
    ]
    details = tuple(text for save in saves for text in _frozen_weights(save.variables))
    yield Receipt("checkpoint", "\n".join(lines) or "Nothing to save.", details=details)
    for save in saves:
        yield from _stale(save.checkpoint)
        yield from skipped(save.variables, "saved", save.checkpoint.project)
        if save.variables and save.variables.doubtful:
            reasons = format_reasons(save.variables.doubtful)
            text = f"These variables were saved, but failed a trial load: {reasons}."
            yield warning("variables_doubtful", text, "Write what you need of them to a file.")
        if save.growing:
            names = format_names(save.growing)
            text = f"Still being appended to, so saved without the very end: {names}."
            yield warning("growing", text)


def restored(
    preparation: Preparation,
    checkpoint: Checkpoint,
    cause: str = "",
    cut_off: CutOff | None = None,
) -> Iterator[Event]:
    """One line, and then a warning for each thing that needs action.

    `cause` says what became of the runtime before.
    """
    variables = preparation.variables or Variables()
    age = format_duration(time.time() - checkpoint.created_at)
    text = f"Restored {_summary(checkpoint, variables)}, saved {age} earlier."
    line = Advice(cause, text + _left_out(checkpoint), kind="resuming" if cause else "")
    yield Receipt("restore", line, details=tuple(_also_back(preparation, checkpoint)))
    yield from _stale(checkpoint)
    yield from _unfinished(variables, cut_off)
    yield from skipped(variables, "restored", checkpoint.project)
    if variables.kept:
        text = f"Not rolled back, and as they were just now: {format_names(variables.kept, 20)}."
        yield warning("kept", text, "Make again any that refer to a restored value.")
    if variables.overwritten:
        names = format_names(variables.overwritten, 20)
        yield warning("overwritten", f"Replaced for good, since no checkpoint had them: {names}.")
    yield from (Notice(text, warning=True) for text in preparation.warnings)


def reloaded(variables: Variables, project: str) -> Iterator[Event]:
    """For a new kernel in a workspace that was already there."""
    if variables.names and variables.saved_at:
        age = format_duration(time.time() - variables.saved_at)
        count = format_count(len(variables.names), "variable")
        text = f"This is a new kernel. It has the {count} saved {age} earlier."
        yield notice("new_kernel", text, *_running_locals(variables))
    yield from _unfinished(variables, None)
    yield from skipped(variables, "restored", project)


@contextmanager
def in_one_line(listener: Listener, is_retry: bool) -> Iterator[Listener]:
    """For work that goes on after a loss: what needs no action joins the details of its restore.

    A retry has already said that it rents, and itself runs again the cells whose work was lost.
    """
    folded = {"cut_off", "cell_cut_off", *["cells_unsaved"] * is_retry}
    stages = {"restore", *["provision"] * is_retry}
    held: list[Receipt | Notice] = []

    def hold(event: Event) -> None:
        match event:
            case Receipt(stage, text, ok=True) if text and stage in stages:
                held.append(event)
                listener(StageEnded(event.stage))
            case Notice() if held or event.kind in folded:
                held.append(event)
            case _:
                listener(event)

    try:
        yield hold
    finally:
        for event in _fold(held, folded):
            listener(event)


def _fold(events: list[Receipt | Notice], folded: Collection[str]) -> list[Receipt | Notice]:
    restores = [e for e in events if isinstance(e, Receipt) and e.stage == "restore"]
    if not restores:
        return events
    main = restores[-1]
    shown = [e for e in events if isinstance(e, Notice) and e.kind not in folded]
    rest = [Advice(e.text).cause for e in events if e is not main and e not in shown]
    *cause, line = map(str, Advice(main.text).parts)
    return [replace(main, text=line, details=(*cause, *rest, *main.details)), *shown]


def _also_back(preparation: Preparation, checkpoint: Checkpoint) -> Iterator[str]:
    variables = preparation.variables or Variables()
    older = checkpoint.created_at - (variables.saved_at or checkpoint.created_at)
    if older > _SAME_SAVE_SECONDS:
        yield f"The variables are {format_duration(older)} older than the files."
    # Environment variables go unnamed, since libraries set most of them as they are imported.
    if settings := [name for name in variables.settings if not name.startswith("$")]:
        yield f"Also back: {format_names(settings)}."
    if preparation.files_elsewhere:
        yield f"Back under /content: {format_names(preparation.files_elsewhere)}."
    if preparation.packages:
        yield f"Installed again: {format_names(preparation.packages)}."
    yield from _running_locals(variables)


def _running_locals(variables: Variables) -> Iterator[str]:
    if variables.running_locals:
        function, _, local = variables.running_locals[0].rpartition(".")
        yield (
            f"The locals of the functions that were running are back too "
            f"({format_names(variables.running_locals)}), "
            f"as in colab_locals[{function!r}][{local!r}]."
        )


def _unfinished(variables: Variables, cut_off: CutOff | None) -> Iterator[Notice]:
    """Which work is not all back."""
    saved_at = variables.saved_at or 0
    if finished := [m for m in variables.newer_cells if m.ended_at and m.began_at > saved_at]:
        names = format_names([f"`{mark.label}`" for mark in finished])
        text = f"The variables lack the work of these cells, so run them again: {names}."
        yield warning("cells_unsaved", text)
    for mark in variables.newer_cells:
        is_resumable = cut_off and cut_off.id == mark.id
        if mark not in finished and not (cut_off and is_resumable and cut_off.standing):
            fate = "had finished" if mark.ended_at else "was cut off"
            is_partly_back = variables.during_cell and mark.began_at <= saved_at
            into = f"{format_duration(saved_at - mark.began_at)} into it"
            how_far = into if is_partly_back else "before it"
            text = f"The cell `{mark.label}` {fate}, and the variables are from {how_far}."
            again = is_resumable and remedy("{} runs it again.", "resume", id=mark.id)
            yield warning("cells_unsaved" if mark.ended_at else "cell_cut_off", text, again)
    if cut_off and cut_off.standing:
        step = remedy("{} continues it.", "resume", id=cut_off.id)
        yield warning("cut_off", f"`{cut_off.label}` was cut off at {cut_off.standing}.", step)


def _frozen_weights(variables: Variables | None) -> Iterator[str]:
    if variables and variables.from_hub:
        sizes = [f"{name} ({format_bytes(size)})" for name, size in variables.from_hub.items()]
        yield Advice(
            f"Frozen weights of {format_names(sizes)} are not in the checkpoint. A resume "
            "downloads them from the Hugging Face Hub.",
            remedy("{} stores them too.", "SessionManager", refer_to_hub=False),
        )


def _summary(checkpoint: Checkpoint, variables: Variables | None) -> str:
    parts = [format_count(checkpoint.files, "file")]
    parts += [format_bytes(checkpoint.size)] * bool(checkpoint.files)
    if variables and variables.names:
        size = f" of {format_bytes(variables.size)}" if variables.size else ""
        parts.append(format_count(len(variables.names), "variable") + size)
        parts += ["frozen weights from the Hub"] * bool(variables.from_hub)
    elif checkpoint.session_size > _NOTABLE_BYTES:
        parts.append(f"a session of {format_bytes(checkpoint.session_size)}")
    return f"{checkpoint.snapshot} of {checkpoint.project!r} ({', '.join(parts)})"


def _left_out(checkpoint: Checkpoint) -> str:
    return f" Left out: {format_names(checkpoint.left_out)}." if checkpoint.left_out else ""


def _stale(checkpoint: Checkpoint) -> Iterator[Notice]:
    if checkpoint.stale:
        names = format_names(checkpoint.stale)
        text = f"{checkpoint.snapshot} is stale: it lacks the latest {names}, which kept changing."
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
