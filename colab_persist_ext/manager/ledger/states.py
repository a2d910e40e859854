"""The states of an allocation, and every change between them. Only `lifecycle` makes changes."""

# ruff: noqa: RUF012 (the dictionaries are an enum's values)
from enum import Enum, StrEnum, auto


class State(StrEnum):
    REQUESTED = auto()  # The request may have gone out. No machine has been seen yet.
    ABANDONED = auto()  # Likewise, but nobody wants it any more: release it if it appears.
    GRANTED = auto()  # The machine exists, and no work has touched it.
    ACTIVE = auto()  # It may hold unsaved work.
    RELEASING = auto()  # It holds nothing that is still wanted.
    UNVERIFIED = auto()  # Likewise, and an attempt to prove it gone has failed.
    RELEASED = auto()
    LOST = auto()  # Gone, but not at a client's request.
    NOT_ALLOCATED = auto()


UNANSWERED = (State.REQUESTED, State.ABANDONED)
LIVE = (State.GRANTED, State.ACTIVE)
LEAVING = (State.RELEASING, State.UNVERIFIED)
GONE = (State.RELEASED, State.LOST)
OPEN = (*UNANSWERED, *LIVE, *LEAVING)


class Change(Enum):
    """What can happen, as the state that each state becomes. In any other, it has no effect."""

    ABANDON = {State.REQUESTED: State.ABANDONED}
    ASK_AGAIN = {State.ABANDONED: State.REQUESTED}
    NEVER_CAME = dict.fromkeys(UNANSWERED, State.NOT_ALLOCATED)
    GRANT = {State.REQUESTED: State.GRANTED, State.ABANDONED: State.RELEASING}
    GRANT_OTHER_HARDWARE = dict.fromkeys(UNANSWERED, State.RELEASING)
    SET_UP = {State.GRANTED: State.ACTIVE}
    GIVE_BACK_UNUSED = {State.GRANTED: State.RELEASING}
    RELEASE = dict.fromkeys(LIVE + LEAVING, State.RELEASING)
    FAIL_TO_PROVE = {State.RELEASING: State.UNVERIFIED}
    SEE_GONE = dict.fromkeys(LIVE, State.LOST) | dict.fromkeys(LEAVING, State.RELEASED)
    LOSE_UNDER_WORK = dict.fromkeys(GONE, State.LOST)  # So the next runtime says that it resumes.
    SEE_AGAIN = {State.RELEASED: State.UNVERIFIED, State.LOST: State.ACTIVE}
