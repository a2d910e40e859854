"""Records the cells that a runtime was handed behind a running one.

Only the cell whose turn it is has a row. When it completes, the next one gets a row and inherits
its recipe. So a cell that Jupyter would have dropped after an error is never on record, and a
reclaim leaves exactly one cell to resume.
"""

import json
import shutil
from collections.abc import Sequence
from dataclasses import replace

from colab_persist_ext.base import logs
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import JobRow, Spell
from colab_persist_ext.manager.results import QueuedCell
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.records import CellRequest, label_of

_QUEUE, _RECIPE = "queue.json", "recipe.json"


def write(ledger: Ledger, row: JobRow, cells: Sequence[QueuedCell]) -> None:
    """`cells` has the whole queue, with `row` and those before it. Secret code is left out."""
    stored = [
        cell if logs.hidden.mask(cell.code) == cell.code else replace(cell, code="")
        for cell in cells
    ]
    folder = ledger.job_folder(row.id)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(folder / _QUEUE, wire.dumps(stored))
    ledger.update(row, next=_after(row.id, cells))


def read(ledger: Ledger, id: str) -> list[QueuedCell]:
    """The whole queue that this cell is part of, for as long as the cell has not completed."""
    file = ledger.job_folder(id) / _QUEUE
    stored = json.loads(file.read_bytes()) if file.exists() else ()
    return [wire.decode(QueuedCell, fields) for fields in stored]


def advance(ledger: Ledger, done: JobRow) -> None:
    """A cell has completed, so it is the turn of the next. Call it in a transaction."""
    cells, folder = read(ledger, done.id), ledger.job_folder(done.id)
    cell = next((cell for cell in cells if cell.id == done.next), None)
    if cell and done.allocation and not ledger.get(JobRow, cell.id):
        own = ledger.job_folder(cell.id)
        own.mkdir(mode=0o700, exist_ok=True)
        for name in (_QUEUE, _RECIPE) if cell.code else (_QUEUE,):
            if (folder / name).exists():
                shutil.copy(folder / name, own)
        began_at = done.created_at + (done.seconds or 0)
        ledger.put(Spell(cell.id, done.provider, done.allocation, done.project, began_at, None))
        # Where a retry has been called off or has failed, that was for the whole queue.
        is_called_off = done.is_called_off or bool(done.retry_failure)
        ledger.add(
            JobRow(
                cell.id,
                done.provider,
                done.runtime,
                done.project,
                kind="cell",
                label=label_of(cell.code) or "a cell that holds a secret",
                client=done.client,
                stop_after=False,
                owner=done.owner,
                created_at=began_at,
                allocation=done.allocation,
                submitted=True,
                role=done.role,
                delivery=done.delivery and replace(done.delivery, patterns=()),
                next=_after(cell.id, cells),
                was_queued=True,
                chain=cell.key,
                retries=0 if is_called_off else cell.retries,
                is_called_off=is_called_off,
            )
        )
    (folder / _QUEUE).unlink(missing_ok=True)


def requests_for(cells: Sequence[QueuedCell], first: CellRequest) -> tuple[CellRequest, ...]:
    """What the runtime needs to run `cells` behind `first`."""
    bare = replace(first, timeout=None, inputs={}, small_inputs={})
    return tuple(
        replace(bare, id=cell.id, code=cell.code, number=cell.number, has_retries=cell.goes_on)
        for cell in cells
    )


def _after(id: str, cells: Sequence[QueuedCell]) -> str:
    ids = [cell.id for cell in cells]
    return [*ids, ""][ids.index(id) + 1]
