"""The states of a job, and every change between them. `Ledger.change` is the only way to make one.

The ledger stores a state as the fields of `STATE_FIELDS`, which every release can read.
"""

from enum import Enum, IntEnum, auto
from typing import Any

STATE_FIELDS = frozenset(("status", "submitted", "allocation", "role", "owes_files", "stop_after"))


class JobState(IntEnum):
    """In the order in which a job comes to them. It may skip any."""

    WAITING = auto()  # It is on record, and its client is still finding it a runtime.
    SENDING = auto()  # It has a runtime, which may or may not have heard of it.
    QUEUED = auto()  # Its client has sent it, and the runtime knows the rest.
    RUNNING = auto()
    UNKNOWN = auto()  # Its runtime went away unseen, and no checkpoint has been read since.
    UNCONFIRMED = auto()  # It was cut off, or its save failed. A checkpoint may yet say otherwise.
    ENDED = auto()


ACTIVE_STATES = (JobState.WAITING, JobState.SENDING, JobState.QUEUED, JobState.RUNNING)
_OVER = (JobState.UNKNOWN, JobState.UNCONFIRMED, JobState.ENDED)
_UNSENT = (JobState.WAITING, JobState.SENDING)
_SENT = (JobState.SENDING, JobState.QUEUED, JobState.RUNNING, JobState.UNKNOWN)


class JobChange(Enum):
    """What can happen: the states that it can happen in, and the fields that it sets.

    Several clients may follow one job. So a change that comes too late, when the job is past all of
    those states, has no effect. In any other state it is a fault.
    """

    PLACE = _UNSENT, {"submitted": False}  # With the `allocation`.
    SEND = (JobState.SENDING,), {"submitted": True}
    CANCEL_UNSENT = (JobState.WAITING,), {"status": "cancelled"}
    FAIL_UNSENT = _UNSENT, {"status": "failed", "owes_files": False}
    NEVER_ARRIVE = (JobState.WAITING, *_SENT), {"status": "interrupted", "owes_files": False}
    SEE_QUEUED = _SENT, {"status": "queued", "submitted": True}
    SEE_RUNNING = _SENT, {"status": "running", "submitted": True}
    LOSE_SIGHT = _SENT, {"status": "unknown"}
    END = (*_SENT, JobState.UNCONFIRMED), dict[str, Any]()  # With the `status` of its record.
    # What is owed after the end.
    CLOSE_FILES = _OVER, {"owes_files": False}
    CLOSE_RUNTIME = _OVER, {"stop_after": False}
    # A foreground cell is a job too, once nobody watches it.
    LEAVE = (JobState.QUEUED, JobState.RUNNING), {"role": "left"}
    ADOPT = tuple(JobState), {"role": "job"}

    def __init__(self, allowed_in: tuple[JobState, ...], fields: dict[str, Any]) -> None:
        self.allowed_in, self.fields = allowed_in, fields
