"""Has a project's kernel save and load its variables, and keeps one bad value from costing more."""

import json
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import psutil

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.masking import Secrets
from colab_persist_ext.errors import CheckpointError, ColabPersistError, KernelCrashedError
from colab_persist_ext.events import Listener, Progress, Stage, format_reasons
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import Variables
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.protocol.wire import KernelRequest
from colab_persist_ext.vm.kernels import WAKE_SIGNAL, Kernel

R = TypeVar("R")
_GRACE_SECONDS = 10
_SILENCE_SECONDS = 900  # The limit between variables, when the kernel writes files or is busy.
_HEADWAY_BYTES = 1 << 20


class _StuckError(KernelCrashedError):
    """The kernel lives, but heeds no signal."""


class Step:
    """One save, load or setup cell in the kernel, which is watched in case it hangs.

    It makes headway while the variable that it is at changes, or its memory or output grows.
    """

    def __init__(
        self,
        stage: Stage,
        project: str,
        kernel: Kernel,
        in_hand: Path,
        listener: Listener,
        title: str = "",
    ) -> None:
        self._title = title
        self.id = f"variables-{project}"
        self.kernel = kernel
        self.variable = ""
        self.hung: set[str] = set()
        self.interrupted_at: float | None = None
        self.interrupted_in = ""  # Noted at once, since the kernel clears the name as it stops.
        self._stage = stage
        self.project = project
        self._in_hand = in_hand
        self._listener = listener
        self._headway_at, self._memory = time.monotonic(), 0

    def __str__(self) -> str:
        return f"{self._text.lower()[:1]}{self._text[1:]} of project {self.project!r} ({self.id})"

    def run(self, request: KernelRequest[R], seconds: float) -> R:
        self._in_hand.unlink(missing_ok=True)
        self._tell()
        return self.kernel.call(request, lambda: self._watch(seconds))

    def interrupt(self) -> None:
        self.interrupted_at = self.interrupted_at or time.monotonic()
        self.interrupted_in = self.variable_in_hand() or self.interrupted_in
        self.kernel.nudge(signal.SIGINT)

    def variable_in_hand(self) -> str:
        with suppress(FileNotFoundError):
            return self._in_hand.read_text(errors="replace").strip()
        return ""

    @property
    def _text(self) -> str:
        verb = "Saving" if self._stage == "checkpoint" else "Restoring"
        what = f"variable {self.variable}" if self.variable else "variables"
        return self._title or f"{verb} {what}"

    def _tell(self) -> None:
        self._listener(Progress(self._stage, self._text))

    def _watch(self, seconds: float) -> None:
        now, variable, memory = time.monotonic(), self.variable_in_hand(), 0
        with suppress(psutil.Error):
            process = psutil.Process(self.kernel.process.pid)
            memory = process.memory_info().rss
            if hasattr(process, "io_counters"):  # A download of weights shows only here.
                memory += process.io_counters().write_chars
        if variable != self.variable or memory > self._memory + _HEADWAY_BYTES:
            self.variable, self._memory, self._headway_at = variable, memory, now
            self._tell()
        limit = self._headway_at + (seconds if variable else _SILENCE_SECONDS)
        if now > min(limit, self.interrupted_at or limit) + _GRACE_SECONDS:
            raise _StuckError("the kernel does not answer")
        if variable and now > limit:
            self.hung.add(variable)
            self.kernel.nudge(WAKE_SIGNAL)


class KernelVariables:
    """A variable that hung or crashed a kernel on loading is not tried again until a restart.

    The project's lock owns its fields.
    """

    def __init__(self, project: str, layout: Layout, terms: Terms, secrets: Secrets) -> None:
        self._project, self._terms, self._secrets = project, terms, secrets
        self._in_hand = layout.variable_in_hand(project)
        self._folder = layout.variables(project)
        self._unloadable_file = layout.state(project) / "unloadable.json"
        self._interrupted: dict[str, str] = {}  # Passed over on this runtime only.
        self._stuck: Step | None = None
        self.step: Step | None = None

    @property
    def are_stored(self) -> bool:
        return self._terms.policy.save_variables and self._folder.exists()

    @property
    def is_stuck(self) -> bool:
        return bool(
            self._stuck and self._stuck.kernel.is_alive() and self._stuck.variable_in_hand()
        )

    def save(self, kernel: Kernel, listener: Listener) -> Variables:
        """Raises `CheckpointError` if the save fails as a whole. The one before is then kept."""
        if self._stuck and self.is_stuck:
            raise _hanging(self._stuck)
        seconds = self._terms.policy.variable_seconds
        self.step = step = Step("checkpoint", self._project, kernel, self._in_hand, listener)
        try:
            saved = step.run(calls.SaveNamespace(self._secrets.values), seconds)
        except _StuckError:
            self._stuck = step
            raise _hanging(step) from None
        except ColabPersistError as error:
            raise CheckpointError(self._secrets.mask(self._why_unsaved(step, error))) from None
        finally:
            self.step = None
        saved = replace(saved, **self._secrets.mask(vars(saved)))
        self._record_unloadable(
            {k: why for k, why in self._unloadable().items() if k not in saved.names}
        )
        for name in self._interrupted.keys() & set(saved.names):
            del self._interrupted[name]
        return saved

    def load(self, kernel: Kernel, again: bool, listener: Listener) -> Variables | None:
        """Raises `KernelLostError` if a variable ends the kernel. A new one can load the rest."""
        unloadable, seconds = self._unloadable(), self._terms.policy.variable_seconds
        self.step = step = Step("restore", self._project, kernel, self._in_hand, listener)
        try:
            request = calls.LoadNamespace(again, seconds, unloadable | self._interrupted)
            loaded = step.run(request, seconds)
        except KernelCrashedError as error:
            name = step.interrupted_in or step.variable_in_hand() or step.variable
            if is_stuck := isinstance(error, _StuckError):
                kernel.kill()
            if step.interrupted_at:
                self._interrupted |= {name: "its loading was interrupted"} if name else {}
                raise CheckpointError("Restoring was interrupted. The next cell goes on.") from None
            if not name or name in unloadable:
                raise CheckpointError(
                    f"The variables were not restored: {error}. Try again.",
                    remedy(
                        "Or go on without them: {}", "restart", project=step.project, fresh=True
                    ),
                ) from None
            self._record_unloadable(
                unloadable | {name: f"it {'hung' if is_stuck else 'crashed'} the kernel"}
            )
            raise wire.KernelLostError(f"Loading {name} ended the kernel.") from None
        finally:
            self.step = None
        if loaded:
            self._record_unloadable(
                unloadable | {k: why for k, why in loaded.skipped.items() if k in step.hung}
            )
        return loaded

    @contextmanager
    def showing(self, step: Step) -> Iterator[None]:
        self.step = step
        try:
            yield
        finally:
            self.step = None

    def forget_failures(self) -> None:
        """Let the next load try every variable."""
        self._interrupted.clear()
        self._record_unloadable({})

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _unloadable(self) -> dict[str, str]:
        file = self._unloadable_file
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def _record_unloadable(self, unloadable: dict[str, str]) -> None:
        if unloadable != self._unloadable():
            write_atomically(self._unloadable_file, json.dumps(unloadable))

    def _why_unsaved(self, step: Step, error: ColabPersistError) -> str:
        start = f"The variables of {self._project!r} were not saved"
        if step.interrupted_at:
            at = step.interrupted_in and f" at {step.interrupted_in}"
            return f"{start}: that was interrupted{at}."
        if not step.kernel.is_alive():
            at = step.variable_in_hand() and f" at {step.variable_in_hand()}"
            return f"{start}: the kernel crashed{at}. Those of the save before are kept."
        return f"{start}: {str(error).rstrip('.')}. To go on without, set save_variables to False."


def losses_of(captured: Variables) -> str:
    """What a capture lacks, as sentences."""
    skipped = {k: why for k, why in captured.skipped.items() if k.isidentifier()}
    kinds = {
        "Not saved": skipped,
        "Saved without": captured.missing_parts,
        "May come back different": captured.caveats,
    }
    return " ".join(f"{kind}: {format_reasons(found)}." for kind, found in kinds.items() if found)


def _hanging(step: Step) -> CheckpointError:
    return CheckpointError(
        f"The kernel hangs in {step}, and ignores interrupts.",
        remedy(
            "{} gives a new one, with the variables of the save before.",
            "restart",
            project=step.project,
        ),
    )
