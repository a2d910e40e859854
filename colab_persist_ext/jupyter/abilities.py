"""Which of the faster routes get through the proxy in front of a server."""

import logging
from collections.abc import Callable, Mapping
from typing import Literal

Ability = Literal["raw_files", "binary_frames"]
_log = logging.getLogger(__name__)


class Abilities:
    """The first attempt at a route decides. `record` keeps the findings for later clients."""

    def __init__(self, found: Mapping[str, bool], record: Callable[[Ability, bool], None]) -> None:
        self._found, self._record = dict(found), record

    def has(self, ability: Ability) -> bool | None:
        """`None` until it has been tried."""
        return self._found.get(ability)

    def note(self, ability: Ability, works: bool) -> None:
        if ability not in self._found:
            _log.info("The proxy %s %s", "carries" if works else "does not carry", ability)
            self._found[ability] = works
            self._record(ability, works)
