"""A Colab GPU behind a notebook cell that bills only while it works and never forgets.

In IPython, `%load_ext colab_persist_ext` adds the magics. From Python, use `SessionManager`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from colab_persist_ext.advice import Remedy
from colab_persist_ext.errors import (
    AllocationRefusedError,
    CellError,
    CellTimeoutError,
    CheckpointError,
    ColabPersistError,
    ConsentError,
    DatasetError,
    InvalidRequestError,
    KernelCrashedError,
    KernelStartError,
    NewerFormatError,
    NoRuntimeError,
    ProviderError,
    ReleaseUnverifiedError,
    RemoteError,
    RuntimeBusyError,
    RuntimeLostError,
    RuntimeUnreachableError,
    SignInError,
    StoreError,
    TransferError,
)
from colab_persist_ext.resuming import resumable

if TYPE_CHECKING:
    from colab_persist_ext.manager.results import (
        Caller,
        CellResult,
        Check,
        Checkpoint,
        FileListing,
        Forward,
        Hardware,
        History,
        Imported,
        Job,
        LogPage,
        ProjectList,
        Removal,
        RuntimeStatus,
        Session,
        SetupCell,
        SignIn,
        Spending,
        Status,
        StopResult,
        Sweep,
        TransferResult,
        Usage,
        VariableInfo,
        WorkspaceResult,
    )
    from colab_persist_ext.manager.session import SessionManager

__all__ = [
    "AllocationRefusedError",
    "Caller",
    "CellError",
    "CellResult",
    "CellTimeoutError",
    "Check",
    "Checkpoint",
    "CheckpointError",
    "ColabPersistError",
    "ConsentError",
    "DatasetError",
    "FileListing",
    "Forward",
    "Hardware",
    "History",
    "Imported",
    "InvalidRequestError",
    "Job",
    "KernelCrashedError",
    "KernelStartError",
    "LogPage",
    "NewerFormatError",
    "NoRuntimeError",
    "ProjectList",
    "ProviderError",
    "ReleaseUnverifiedError",
    "Remedy",
    "RemoteError",
    "Removal",
    "RuntimeBusyError",
    "RuntimeLostError",
    "RuntimeStatus",
    "RuntimeUnreachableError",
    "Session",
    "SessionManager",
    "SetupCell",
    "SignIn",
    "SignInError",
    "Spending",
    "Status",
    "StopResult",
    "StoreError",
    "Sweep",
    "TransferError",
    "TransferResult",
    "Usage",
    "VariableInfo",
    "WorkspaceResult",
    "resumable",
]


def __getattr__(name: str) -> Any:
    # On first use, since a runtime gets this file but not the client's half of the package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "session" if name == "SessionManager" else "results"
    return getattr(importlib.import_module(f"{__name__}.manager.{module}"), name)


def load_ipython_extension(shell: Any) -> None:
    from colab_persist_ext.notebook import load

    load(shell)
