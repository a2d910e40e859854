"""Tells the notebooks and folders that share a project of each other, and of what they do to it."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import Listener, format_date, format_names, warning
from colab_persist_ext.manager.arguments import is_notebook, project_named_after
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Visitor
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.transfers.private_files import PrivateFiles
from colab_persist_ext.manager.transfers.source import SourceFolder
from colab_persist_ext.manager.transfers.work import Work


@dataclass
class Visitors:
    _settings: Settings
    _ledger: Ledger
    _place: str = "Another client"  # What the others call this one.

    def arrive(self, work: Work, listener: Listener) -> None:
        """Call before work, to hear what others have done. It writes only if something changed."""
        if work.caller is None:
            return
        ledger, self._place = self._ledger, str(work.caller.place)
        id = f"{ledger.provider}/{work.project}/{self._place}"
        if (visitor := ledger.get(Visitor, id)) is None:
            ledger.put(visitor := Visitor(id, ledger.provider, work.project, self._place))
        for text, moment in visitor.news.items():
            listener(warning("news", f"{text} at {format_date(moment)}."))
        changes = {
            "client": ledger.client,
            "news": {},
            "told_of": self._introduce(visitor, listener),
            **self._check_source(visitor, work.source, listener),
        }
        if any(getattr(visitor, name) != value for name, value in changes.items()):
            ledger.update(visitor, **changes)

    @contextmanager
    def affected_by(
        self, deed: str, runtime: str, project: str | None, listener: Listener
    ) -> Iterator[None]:
        """Around something that others on the runtime, or in one project there, will notice."""
        allocation = self._ledger.running(runtime)
        present = self._ledger.others_at(allocation) if allocation else []
        others = [other for other in present if project in (None, other.project)]
        yield
        if others:
            names = format_names([f"{other.place} (project {other.project!r})" for other in others])
            listener(warning("affects_others", f"This also affects {names}, which will be told."))
        with self._ledger.transaction():
            for other in map(self._ledger.reread, others):
                self._ledger.update(other, news=other.news | {f"{self._place} {deed}": time.time()})

    def _introduce(self, visitor: Visitor, listener: Listener) -> tuple[str, ...]:
        own = Path(visitor.place)
        places = (other.place for other in self._ledger.select(Visitor, project=visitor.project))
        strangers = [
            place
            for place in places
            if place not in visitor.told_of and not _is_same_place(own, Path(place))
        ]
        if strangers:
            name = project_named_after(own)
            if name == visitor.project:
                name = project_named_after(own.with_name(f"{own.parent.name}-{own.name}"))
            listener(
                warning(
                    "shared_project",
                    f"Project {visitor.project!r} has also been used from "
                    f"{format_names(strangers)}. You share its files and variables.",
                    remedy("For one of your own, use {}.", "use", project=name),
                )
            )
        return (*visitor.told_of, *strangers)

    def _check_source(
        self, visitor: Visitor, source: SourceFolder | None, listener: Listener
    ) -> dict[str, str]:
        if source is None and visitor.source:
            with logged(ColabPersistError):
                source = SourceFolder(Path(visitor.source), PrivateFiles(self._settings), math.inf)
                if source.state != visitor.source_state:
                    text = f"{source.root} has changed, and this runs its older copy."
                    step = remedy("{} sends it every time.", "use", source=str(source.root))
                    listener(warning("stale_source", text, step))
        return {"source": str(source.root), "source_state": source.state} if source else {}


def _is_same_place(one: Path, other: Path) -> bool:
    """A notebook and the commands that are typed in its folder belong together."""
    notebook, folder = (one, other) if is_notebook(one) else (other, one)
    return one == other or (is_notebook(notebook) and notebook.parent == folder)
