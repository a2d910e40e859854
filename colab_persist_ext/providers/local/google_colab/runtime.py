from .errors import NeedsColabError


def unassign() -> None:
    raise NeedsColabError("runtime.unassign")
