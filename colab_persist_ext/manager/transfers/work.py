"""What a cell or a job needs on the runtime, checked here before anything is allocated."""

import hashlib
import json
import keyword
import os
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from colab_persist_ext.advice import remedy
from colab_persist_ext.base import logs
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import Listener
from colab_persist_ext.manager.arguments import check_positive, workspace_path
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.ledger import job_logs, queues
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import Delivery, JobRow
from colab_persist_ext.manager.lifecycle.runtimes import Target
from colab_persist_ext.manager.results import Caller, QueuedCell
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.manager.transfers import variables
from colab_persist_ext.manager.transfers.private_files import PrivateFiles
from colab_persist_ext.manager.transfers.source import SourceFolder
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.records import CellRequest


def new_id() -> str:
    return uuid.uuid4().hex[:10]


def checksum_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


@dataclass(frozen=True)
class Order:
    """What is to be run: a cell's `code`, or a `script`, or with a `grid` a sweep of that."""

    code: str = ""
    is_detached: bool = False
    script: str = ""  # The full path of a script or a notebook.
    arguments: Sequence[str] = ()
    parameters: dict[str, Any] = field(default_factory=dict)
    output: str | None = None
    checkpoint_seconds: float | None = None
    grid: dict[str, Any] = field(default_factory=dict)
    parallel: int = 1
    runtimes: int = 1
    since: float = 0  # A sweep runs again the trials that had finished before this moment.


@dataclass(frozen=True)
class Recipe:
    """How work was asked for. It is stored for `resume`, so fields may only be added."""

    target: Target
    order: Order
    options: dict[str, Any]  # Keyword arguments of `Work`.
    inputs: tuple[str, ...]  # Only their names.
    folder: str
    notebook: str | None
    checksum: str = ""  # Of the script.
    after: str = ""  # The cell before it, if Drive had not confirmed that one's save.

    def write(self, ledger: Ledger, id: str) -> None:
        """Code that holds a secret is not written down, and so cannot be resumed."""
        with logged(OSError):
            checksum = self.order.script and checksum_of(Path(self.order.script))
            fields = wire.encode(replace(self, checksum=checksum))
            if logs.hidden.mask(fields) == fields:
                job_logs.folder(ledger, id)
                write_atomically(job_logs.recipe_file(ledger, id), json.dumps(fields, default=str))

    @staticmethod
    def read(ledger: Ledger, id: str) -> "Recipe | None":
        file = job_logs.recipe_file(ledger, id)
        if not file.exists():
            return None
        recipe = wire.decode(Recipe, json.loads(file.read_bytes()))
        own = [cell for cell in queues.read(ledger, id)[1:] if cell.id == id]
        return recipe.for_queued(own[0]) if own else recipe

    def for_queued(self, cell: QueuedCell) -> "Recipe":
        """A queued cell shares only its place, source and secrets with the cell that it follows."""
        own = {"retries": cell.retries, "timeout": None, "fetch": ()}
        return replace(self, order=Order(cell.code), options=self.options | own, inputs=())


class Work:
    """`resumes` is the try before, if this goes on with work that was cut off.

    It `is_retry` if nobody asked for it again. Its `secrets` are read from `environment`.
    """

    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        target: Target,
        order: Order,
        *,
        timeout: float | None = None,
        stop: bool = False,
        grace: float = 0,
        retries: int = 0,
        source: str | os.PathLike[str] | None = None,
        secrets: Sequence[str] = (),
        inputs: Mapping[str, object] | None = None,
        outputs: Sequence[str] = (),
        caller: Caller | None = None,
        in_content: bool = False,
        fetch: Sequence[str] = (),
        resumes: JobRow | None = None,
        is_retry: bool = False,
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        assert target.project is not None
        check_positive("The timeout", timeout)
        check_positive("The grace", grace or None)
        if retries < 0:
            raise InvalidRequestError(remedy("{} must be 0 or more.", retries=None))
        self.target, self.project, self.timeout, self.stop = target, target.project, timeout, stop
        self.order, self.grace, self.retries, self.is_retry = order, grace, retries, is_retry
        self.chain = (
            (resumes.chain or resumes.id) if resumes else (caller and caller.request) or new_id()
        )
        # These two move on with each try.
        self.resumes, self.retries_left = resumes.id if resumes else "", retries
        self.goes_on = bool(retries or resumes)  # Whether training continues from its last save.
        self.caller, self.in_content = caller, in_content
        patterns = tuple(map(workspace_path, [fetch] if isinstance(fetch, str) else fetch))
        self.delivery = Delivery(str(caller.folder if caller else Path.cwd()), patterns)
        self._client = ledger.client
        self._inputs, self._outputs = dict(inputs or {}), tuple(outputs)
        for name in (*self._inputs, *self._outputs):
            if not name.isidentifier() or keyword.iskeyword(name):
                raise InvalidRequestError(
                    f"{name!r} is not a variable's name. Give names, as in a,b."
                )
        self.secrets = _read_secrets(secrets, environment)
        self.source = None
        if source:
            root, limit = Path(source).expanduser().resolve(), settings.max_workspace_gib
            self.source = SourceFolder(root, PrivateFiles(settings), limit * 2**30)
        if self._inputs and ledger.running(target.runtime) is None:
            same_python = settings._provider_type.runs_here
            variables.pack_all(self._inputs, sys.version_info[:2] if same_python else None)
        options: dict[str, Any] = {
            "timeout": timeout,
            "stop": stop,
            "grace": grace,
            "retries": retries,
            "source": self.source and str(self.source.root),
            "secrets": tuple(secrets),
            "outputs": self._outputs,
            "in_content": in_content,
            "fetch": patterns,
        }
        notebook = caller.notebook if caller else None
        self.recipe = Recipe(
            target, order, options, tuple(self._inputs), self.delivery.folder, notebook
        )

    @property
    def place_in_chain(self) -> dict[str, Any]:
        """The fields of a `JobRow` that say which work it is, and which try."""
        order = repr(replace(self.order, arguments=tuple(self.order.arguments)))
        return {
            "chain": self.chain,
            "digest": hashlib.sha256(order.encode()).hexdigest()[:16],
            "resumes": self.resumes,
            "retries": self.retries_left,
        }

    def leading_queue(self, id: str) -> QueuedCell:
        """This cell as the first of a queue. A retry may go back to it, unless it had inputs."""
        number = self.caller.cell_number if self.caller else None
        cell = QueuedCell(self.chain, self.order.code, number, id=id)
        return cell if self._inputs else replace(cell, retries=self.retries, is_retry=self.is_retry)

    def lend_secrets(self, runtime: Runtime) -> None:
        """Call before the project is prepared: its setup cells and downloads may need them."""
        runtime.secrets.setdefault(self.project, {}).update(self.secrets)

    def save_first(
        self, runtime: Runtime, is_durable: bool, listener: Listener
    ) -> tuple[str, ...] | None:
        """Save, so that a retry finds what this work found. Answers as `SaveBeforeWork`."""
        request = calls.SaveBeforeWork(self.project, self._client, is_durable)
        with runtime.control.interrupting_variables(listener):
            held = runtime.control.call(request)
        if is_durable:  # The flush has unmounted Drive. Refused for that, we would flush again.
            runtime.drive.note_flush()
            runtime.drive.reopen_after_flush(listener)
        return held

    def send_source(self, runtime: Runtime, listener: Listener) -> None:
        if self.source:
            self.source.sync(runtime, self.project, self._client, listener)

    def cell(
        self, runtime: Runtime, id: str, code: str, generation: str, listener: Listener
    ) -> CellRequest:
        """Send the inputs, and describe the cell that takes them."""
        inputs, small_inputs = (
            variables.send(runtime, self.project, self._client, self._inputs, listener)
            if self._inputs
            else ({}, {})
        )
        return CellRequest(
            id=id,
            client=self._client,
            project=self.project,
            generation=generation,
            code=code,
            timeout=self.timeout,
            inputs=inputs,
            small_inputs=small_inputs,
            outputs=self._outputs,
            client_python=sys.version_info[:2],
            number=self.caller.cell_number if self.caller else None,
            has_retries=self.goes_on,
            secrets=self.secrets,
        )


def _read_secrets(names: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    for name in names:
        if not environment.get(name):
            # Whatever was typed may be the secret itself, so only a plain name is repeated.
            shown = name if name.isidentifier() and name.isupper() else "by that name"
            raise InvalidRequestError(
                f"There is no environment variable {shown}.",
                remedy("Set one, and give {} its name.", secrets=None),
            )
    logs.hidden.add(environment[name] for name in names)
    return {name: environment[name] for name in names}
