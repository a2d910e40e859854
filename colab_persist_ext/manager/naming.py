"""Gives each notebook a project of its own, which stays with it when it is renamed or moved.

A notebook is recognised by its path, and else by the ids of its cells.
"""

import itertools
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.events import Listener, notice, warning
from colab_persist_ext.manager.arguments import is_notebook, local_path, project_named_after
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import KnownNotebook, Visitor
from colab_persist_ext.manager.transfers.work import new_id

_CELL_ID = re.compile(rb'"id": ?"([\w-]{8,64})"')  # Shorter ones are mere counters.
_KEPT_IDS = 20


@dataclass
class Naming:
    _ledger: Ledger
    _answers: dict[tuple[Path, bool], str] = field(default_factory=dict)  # Each cell asks.

    def project_of(self, path: Path, cell_id: str, listener: Listener) -> str:
        """`cell_id` is that of a running cell, which the file may not have yet."""
        key = path, bool(cell_id)
        if key not in self._answers:
            with self._ledger.transaction():
                self._answers[key] = self._decide(path, cell_id, listener)
        return self._answers[key]

    def _decide(self, path: Path, cell_id: str, listener: Listener) -> str:
        in_file, known = _cell_ids_in(path), self._known()
        ids = [cell_id] * bool(cell_id) + in_file
        own = next((row for row in known if row.path == str(path) and not row.is_replaced), None)
        if own and _was_renamed(own, ids):  # Jupyter names a new notebook as the old one was named.
            self._forget_visits(own)
            self._ledger.put(replace(own, is_replaced=True))
            own, known = None, self._known()
        if own is None and (own := _earlier_self(path, ids, known)):
            self._forget_visits(own)
            text = f"This notebook was {own.path}, and keeps its project {own.project!r}."
            listener(notice("project_kept", text))
        if own is None:
            own = KnownNotebook(new_id(), self._ledger.provider, "", self._free_name(path, known))
            _point_to_left_work(path, bool(in_file), known, listener)
        kept = tuple(dict.fromkeys([*ids[:_KEPT_IDS], *own.cell_ids]))[:_KEPT_IDS]
        self._ledger.put(replace(own, path=str(path), cell_ids=kept, is_replaced=False))
        return own.project

    def _known(self) -> list[KnownNotebook]:
        """With the notebooks that an earlier release gave the project of their name."""
        rows = self._ledger.select(KnownNotebook)
        paths = {row.path for row in rows}
        return rows + [
            KnownNotebook(visit.id, visit.provider, _place_of(visit), visit.project)
            for visit in self._ledger.select(Visitor)
            if is_notebook(visit.place) and _place_of(visit) not in paths
            if visit.project == project_named_after(Path(visit.place))
        ]

    def _free_name(self, path: Path, known: list[KnownNotebook]) -> str:
        taken = {row.project.lower() for row in known}
        if (plain := project_named_after(path)).lower() not in taken:
            return plain
        taken |= {name.lower() for name in self._ledger.known_projects()}
        ends = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        files = (Path(f"{path.parent.name}-{path.stem}{end}.ipynb") for end in ends)
        return next(name for name in map(project_named_after, files) if name.lower() not in taken)

    def _forget_visits(self, notebook: KnownNotebook) -> None:
        """Or its new path would be told that it shares the project with its old one."""
        for visit in self._ledger.select(Visitor, project=notebook.project):
            if _place_of(visit) == notebook.path:
                self._ledger.remove(visit)


def _place_of(visit: Visitor) -> str:
    return str(local_path(visit.place))


def _cell_ids_in(path: Path) -> list[str]:
    with logged(OSError):
        return [found.decode() for found in _CELL_ID.findall(path.read_bytes())]
    return []


def _is_gone(row: KnownNotebook) -> bool:
    return row.is_replaced or not Path(row.path).exists()


def _was_renamed(row: KnownNotebook, ids_at_its_path: list[str]) -> bool:
    """Whether its cells are now in another file of its folder, and not in the one at its path."""
    path, own = Path(row.path), set(row.cell_ids)
    if not own or own.intersection(ids_at_its_path) or not path.exists():
        return False
    return any(own.intersection(_cell_ids_in(other)) for other in path.parent.glob("*.ipynb"))


def _earlier_self(path: Path, ids: list[str], known: list[KnownNotebook]) -> KnownNotebook | None:
    """A notebook that has left its path, and had these cells or else this name."""
    # A copy has the same cells as its original, so the one of this name comes first.
    for row in sorted(known, key=lambda row: Path(row.path).name != path.name):
        own = set(row.cell_ids)
        if own.intersection(ids) and (
            _is_gone(row) or _was_renamed(row, _cell_ids_in(Path(row.path)))
        ):
            return row
    if path.name.startswith("Untitled"):
        return None
    namesakes = (row for row in known if Path(row.path).name == path.name and not row.is_replaced)
    return next(filter(_is_gone, namesakes), None)


def _point_to_left_work(
    path: Path, has_ids: bool, known: list[KnownNotebook], listener: Listener
) -> None:
    """Without the ids of their cells, a renamed notebook cannot be told from a new one."""
    for row in known:
        old = Path(row.path)
        if old.parent == path.parent and not (has_ids and row.cell_ids) and _is_gone(row):
            text = f"{old.name} has left this folder. Its work is in project {row.project!r}."
            step = remedy("If this is that notebook, use {}.", "use", project=row.project)
            listener(warning("work_elsewhere", text, step))
            return
