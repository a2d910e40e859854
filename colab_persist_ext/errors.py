"""Every failure that a caller can act on. Each message names the cause and the next step."""

import re
from collections.abc import Sequence

from colab_persist_ext.advice import Advice, Remedy


class ColabPersistError(Exception):
    """The base of all errors below. `kind` is its name in the form `no_runtime`."""

    def __init__(self, *parts: object) -> None:
        name = type(self).__name__.removesuffix("Error")
        self.kind = re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()
        super().__init__(Advice(*parts, kind=self.kind))

    @property
    def remedies(self) -> tuple[Remedy, ...]:
        return Advice(self).remedies

    def _render_traceback_(self) -> list[str]:
        # IPython shows this instead of our stack, which would tell the user nothing.
        return [f"{type(self).__name__}: {self}"]


class InvalidRequestError(ColabPersistError, ValueError):
    """A bad option, name, path or setting. Nothing was allocated or changed."""


class NewerFormatError(ColabPersistError):
    """Stored data comes from a newer release. It was left untouched."""


class SignInError(ColabPersistError):
    """There are no Google credentials, or Google rejected them."""


class ProviderError(ColabPersistError):
    """The provider failed or gave no answer, so what it did is unknown."""


class AllocationRefusedError(ProviderError):
    """The provider answered that it will not grant this runtime."""

    may_pass = False  # Whether asking again in a few minutes can help.


class ConsentError(ColabPersistError):
    """Nobody granted the runtime access to Drive in time."""


class NoRuntimeError(ColabPersistError):
    """The call needs a running runtime and does not start one."""


class RuntimeBusyError(ColabPersistError):
    """A cell, job or transfer is in the way."""


class RuntimeUnreachableError(ColabPersistError):
    """The runtime does not answer. It may still exist, and bill."""


class RuntimeLostError(ColabPersistError):
    """The provider no longer lists the runtime."""


class ReleaseUnverifiedError(ColabPersistError):
    """A runtime was told to go but has not been seen to be gone. It may still bill."""


class StoreError(ColabPersistError):
    """The place where checkpoints are kept cannot be read or written."""


class CheckpointError(ColabPersistError):
    """A save or restore could not be completed. What was stored before is unchanged."""


class TransferError(ColabPersistError):
    """A file or variable could not travel."""


class MissingPartError(ColabPersistError):
    """Code used a part of a variable that could not be saved or loaded."""

    why = ""


class CellError(ColabPersistError):
    """A remote cell started and did not finish well. It is never run again unasked."""


class RemoteError(CellError):
    """The remote code raised. `ename`, `evalue` and `traceback` are the remote kernel's."""

    def __init__(self, ename: str, evalue: str, traceback: Sequence[str] = ()) -> None:
        super().__init__()
        self.args = ename, evalue, traceback
        self.ename = ename
        self.evalue = evalue
        self.traceback = list(traceback)

    def __str__(self) -> str:
        return f"{self.ename}: {self.evalue}"

    def _render_traceback_(self) -> list[str]:
        return self.traceback or [str(self)]


class CellTimeoutError(CellError):
    """The cell ran past its timeout and was interrupted."""


class KernelCrashedError(CellError):
    """The remote kernel died under the cell."""


class KernelStartError(ColabPersistError):
    """No kernel starts on the runtime, most often since a package that it imports is broken."""


class DatasetError(ColabPersistError, RuntimeError):
    """A shard is missing, differs from its manifest, or finds no room in the cache."""
