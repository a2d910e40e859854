"""The stored record of how far one loop has come."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from colab_persist_ext.base import logs
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.errors import CheckpointError, NewerFormatError
from colab_persist_ext.protocol import wire
from colab_persist_ext.vm.loops.folders import POSITION

VERSION = 2


@dataclass(frozen=True)
class Position:
    header: str  # What messages call the loop.
    lead_in: str  # A digest of the code that led to the loop.
    began_with: dict[str, str]  # A digest of each variable that it can reach, at its start.
    version: int = VERSION
    saved_at: float = 0
    standing: str = ""  # For people: its turn, and those of the loops inside it.
    turn: int = 0  # How many turns, steps or epochs are done.
    is_finished: bool = False
    state: str | None = None  # The folder of its state. In its first turn it has none.
    reached: dict[str, str] = field(default_factory=dict)  # As `began_with`, but at `turn`.
    needs: list[list[str]] = field(default_factory=list)
    """The form and then the path of each object from the start that the state refers to."""
    changed: list[int] = field(default_factory=list)  # Which of `needs` it changes.
    batches: int = 0  # In how many batches the state holds its arrays.
    drew_from: list[str] = field(default_factory=list)  # The modules whose generators it used.
    items: str = ""  # A digest of the items so far, or of a training's next batch.
    doubts: list[str] = field(default_factory=list)  # Why going on from here is not exact.
    notes: dict[str, float] = field(default_factory=dict)  # What a library's own checkpoint lacks.

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / POSITION, logs.hidden.mask(wire.dumps(self)))


def read_position(folder: Path) -> Position | None:
    try:
        fields = json.loads((folder / POSITION).read_bytes())
        if fields["version"] > VERSION:
            raise NewerFormatError(
                f"This loop was cut off under a newer release: its state is in format "
                f"{fields['version']}, and this release reads up to {VERSION}. Upgrade "
                f"colab-persist-ext to go on, or delete {folder} to start afresh."
            )
        return wire.decode(Position, fields)
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"The saved position of this loop is damaged. Delete {folder} to start afresh."
        ) from error
