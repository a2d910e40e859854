"""Makes the store's room last as long as the runtime, with enough left for the last save."""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.checkpoints import Headroom
from colab_persist_ext.checkpoints.upkeep.retention import GRACE_SECONDS
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import format_count, format_duration
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.stores.base import Storage
from colab_persist_ext.vm.supervisor.projects.project import Project
from colab_persist_ext.vm.supervisor.projects.projects import Projects
from colab_persist_ext.vm.supervisor.warnings import Warnings

_LONGEST_LIFE_SECONDS = 24 * 3600  # Colab's ceiling, on its largest plan.
_UNTRIED_SECONDS = 6 * 3600  # Until we know that deleting frees room, plan this far ahead.
_MOSTLY = 0.5
_RETELL_FACTOR = 1.4  # How far a forecast must be off before the user is given a new one.
_UNTRIED = "If deleting old ones turns out to free no room, they will be {} or more apart."
_BINNED = "Deleting old ones frees no room there. For more saves, empty Drive's bin."
_TIGHT = "For more saves, free some room there."


@dataclass
class Room:
    _terms: Terms
    _storage: Storage
    _warnings: Warnings
    _projects: Projects

    def __post_init__(self) -> None:
        self._lock = Lock(Rank.ROOM, purpose="a look at the store's room")  # Owns the next two.
        self._first_free: int | None = None
        self._told: tuple[str, float] = "", 0  # The last forecast's outlook and interval.

    def for_save(self, project: Project) -> Headroom:
        churn = project.churn  # The save itself works out anew what its files need.
        # A save's uploading threads may thin the projects that this thread has locked for it.
        make = partial(self._make, held=[p for p in self._projects.opened() if p.lock.is_mine])
        with self._lock:
            return Headroom(self._reserve() - churn.kept_for_files, churn.usual, make)

    def review(self, base: float, bytes_per_hour: int) -> float:
        """Make room for timed saves at this pace. Returns the bytes an hour that fit."""
        with self._lock:
            return self._review(base, bytes_per_hour)

    @contextmanager
    def thinning(self, project: Project) -> Iterator[None]:
        """Around the deleting of old checkpoints. A failure is a warning, and fails no save."""
        try:
            yield
            self._warnings.clear("prune_failed", project.name)
        except ColabPersistError as error:
            text = f"Old checkpoints of {project.name!r} were not thinned:"
            self._warnings.set("prune_failed", text, error, project=project.name)

    def _review(self, base: float, bytes_per_hour: int) -> float:
        churns = [project.churn for project in self._projects.opened()]
        size = sum(churn.usual for churn in churns)
        if not size or (free := self._free()) is None:
            return math.inf
        # Beyond the reserve, one save is held back, since sizes vary.
        spare, interval = free - self._reserve() - size, max(base, 3600 * size / bytes_per_hour)
        if not self._storage.writes_back:  # What it gives up is free at once, so no save need wait.
            if spare < size:
                self._make(size - spare)
            return math.inf

        # The wait for the next save began with the last one, so the plan does too.
        age = self._terms.age - (time.monotonic() - max(churn.saved_at for churn in churns))
        life = max(self._lifespan - age, GRACE_SECONDS)
        if spare >= size * life / interval:
            self._tell("", interval)
            return math.inf
        spare += self._make(self._worth_deleting(size, interval, spare))
        if spare < 0:  # The next save is refused. Let that be soon, so that the user hears of it.
            self._tell("", interval)
            return 3600 * size / GRACE_SECONDS

        saves, share = max(spare / size, 1), self._storage.quota.binned_share
        # What is spare must last until room comes back, and what never does, to the end.
        paced = max(min(life, _UNTRIED_SECONDS) if share is None else share * life, GRACE_SECONDS)
        paced /= saves
        if share is None:
            self._tell(_UNTRIED, max(interval, paced), life / saves)
        elif paced < interval * _RETELL_FACTOR:
            self._tell("", interval)
        else:
            self._tell(_BINNED if share > _MOSTLY else _TIGHT, paced)
        return 3600 * size / paced

    @property
    def _lifespan(self) -> float:
        return min(self._terms.age + self._terms.seconds_left, _LONGEST_LIFE_SECONDS)

    def _worth_deleting(self, size: int, interval: float, spare: int) -> int:
        quota, needed = self._storage.quota, size - spare
        if quota.binned_share is None or quota.binned_share > _MOSTLY:
            # One at a time, to see whether room comes back, and so that emptying the bin helps.
            needed = max(needed, size)
        else:  # Each save stays until its successor has had the time to be uploaded.
            needed += int(size * GRACE_SECONDS / interval)
        return needed - quota.awaited

    def _free(self) -> int | None:
        free = self._storage.store.free_space()
        self._first_free = self._first_free or free
        return free

    def _reserve(self) -> int:
        """The room kept for the last save: all variables, up to a third of the store's room."""
        churns = [project.churn for project in self._projects.opened()]
        for churn in churns:
            churn.look_at_values()
        values = min(sum(churn.all_values for churn in churns), (self._first_free or 0) // 3)
        values = max(values, sum(churn.new_values for churn in churns))
        files = sum(churn.kept_for_files for churn in churns)
        return max(values + files, sum(churn.most for churn in churns))

    def _make(self, needed: int, held: Collection[Project] = ()) -> int:
        """Give up old checkpoints until `needed` bytes are deleted. Returns what has come back."""
        with self._lock:
            before = self._free() or 0
            for project in self._projects.opened():
                with project.lock.if_free() as is_free:
                    if is_free or project in held:  # Else a save or a restore may need its packs.
                        with self.thinning(project):
                            needed -= project.make_room(needed)
            return max(0, (self._free() or 0) - before)

    def _tell(self, outlook: str, interval: float, at_worst: float = 0) -> None:
        """Warn of slower saves. A client shows each new text, so small changes are held back."""
        told, before = self._told
        if outlook == told and before / _RETELL_FACTOR < interval < before * _RETELL_FACTOR:
            return
        self._told = outlook, interval
        if not outlook:
            self._warnings.clear("short_of_room")
            return
        hours = format_count(math.ceil(round(self._lifespan) / 3600), "hour")
        self._warnings.set(
            "short_of_room",
            f"At this size, saves are every {format_duration(interval)} so that Drive lasts this "
            f"runtime's {hours}.",
            outlook.format(format_duration(at_worst)),
        )
