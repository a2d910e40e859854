"""How far a cell or a job has come, and its curves.

The work's own process writes this to a file named after its id. The supervisor reports it, and
copies it into each checkpoint, so fields may be added but never changed.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from colab_persist_ext.base.drafts import replacing
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints import Repository
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.layout import Layout

FOLDER = "courses"
_KEPT = 10


@dataclass(frozen=True)
class Curve:
    """An even sample of a series of numbers. `axis` names what `x` counts."""

    name: str
    axis: str
    x: tuple[float, ...]
    y: tuple[float | None, ...]  # None where the number was not finite.
    went_on_at: tuple[float, ...] = ()  # Each `x` from which the work went on after a reclaim.


@dataclass(frozen=True)
class Course:
    step: str  # Such as "step 120 of 500".
    at: float
    curves: tuple[Curve, ...] = ()
    went_on_from: str = ""  # The step of the save that it took up, if it took one up.
    that_save_at: float | None = None


def live_file(layout: Layout, project: str, id: str) -> Path:
    """It lies outside the project's state folder, so that writing it never waits for a save."""
    return layout.project(project) / FOLDER / f"{id}.json"


def read_course(file: Path) -> Course | None:
    if file.exists():
        with logged(OSError, ValueError):
            return wire.decode(Course, json.loads(file.read_bytes()))
    return None


def read_stored_course(repository: Repository, snapshot: str, id: str) -> Course | None:
    with logged(ValueError):
        if data := repository.read_state(snapshot, f"{FOLDER}/{id}.json"):
            return wire.decode(Course, json.loads(data))
    return None


def copy_courses(layout: Layout, project: str) -> None:
    """Bring the newest into a project's state folder, where some of earlier runtimes may lie."""
    live, state = layout.project(project) / FOLDER, layout.state(project)
    for file in _newest_first(live)[:_KEPT]:
        copy, data = state / FOLDER / file.name, file.read_bytes()
        if not (copy.exists() and copy.read_bytes() == data):
            copy.parent.mkdir(exist_ok=True)
            with replacing(copy) as draft:
                draft.write(data)
    for old in (*_newest_first(live)[_KEPT:], *_newest_first(state / FOLDER)[_KEPT:]):
        old.unlink()


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.json"), key=os.path.getmtime, reverse=True)
