"""Shows a call's events in the cell that made it."""

import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from colab_persist_ext.errors import CellError
from colab_persist_ext.events import ConsentNeeded, Event, Notice, Output, Progress, Receipt, Stage
from colab_persist_ext.manager.results import Curve
from colab_persist_ext.notebook.outputs import Replay
from colab_persist_ext.notebook.progress import StageBar
from colab_persist_ext.presentation import style
from colab_persist_ext.presentation.remedies import for_notebook
from colab_persist_ext.presentation.stories import curves_html
from colab_persist_ext.presentation.tables import Table
from colab_persist_ext.protocol.records import PORT_MIME

_QUIET_TRANSFER_SECONDS = 0.5  # A transfer that is over this soon shows no progress bar.


@dataclass
class _Stage:
    text: str = ""
    began: float = field(default_factory=time.monotonic)
    display_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    bar: StageBar | None = None


class CellView:
    """A listener that shows each stage as a progress bar, and then as its receipt."""

    def __init__(self, shell: Any, is_automatic: bool = False) -> None:
        self._shell = shell
        self._is_automatic = is_automatic
        # Turns a runtime's note of a page that it serves into a display of that page.
        self.frame: Callable[[dict[str, Any]], dict[str, Any]] | None = None
        self._replay = Replay(shell)
        self.has_widgets = getattr(shell, "kernel", None) is not None
        self._stages: dict[Stage, _Stage] = {}
        self._latest: Stage | None = None
        self._lock = threading.RLock()

    def __call__(self, event: Event) -> None:
        with self._lock:
            match event:
                case Output(_, {"data": dict(data)}) if PORT_MIME in data and self.frame:
                    self._replay.show(
                        replace(event, content=event.content | {"data": self.frame(data)})
                    )
                case Output():
                    self._replay.show(event)
                case Progress():
                    self._advance(event)
                case ConsentNeeded():
                    self._ask_for_consent(event)
                case Receipt():
                    colour = style.GOOD if event.ok else style.BAD
                    self._end(event.stage, event.text, colour, event.details)
                case Notice():
                    self.say(event.text, style.WARN if event.warning else style.ACCENT)

    def say(self, text: str, colour: str = style.ACCENT) -> None:
        self._publish(self._bundle(text, colour))

    def show(self, table: Table, above: str = "") -> None:
        self._publish({"text/plain": table.text, "text/html": above + table.html})

    def draw(self, curves: Sequence[Curve]) -> None:
        if curves and self.has_widgets:
            names = ", ".join(curve.name for curve in curves)
            self._publish({"text/plain": f"Curves: {names}", "text/html": curves_html(curves)})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._replay.flush()
        # Only the stage that was last under way can have failed, and none if the user's code did.
        has_failed = error and not issubclass(error, CellError)
        for name, stage in list(self._stages.items()):
            is_at_fault = has_failed and stage.bar and name == self._latest
            self._end(name, f"{stage.text}: not finished." if is_at_fault else "", style.BAD)

    def _advance(self, progress: Progress) -> None:
        stage = self._stages.setdefault(progress.stage, _Stage())
        stage.text, self._latest = progress.text, progress.stage
        young = time.monotonic() - stage.began < _QUIET_TRANSFER_SECONDS
        if self.has_widgets and not (progress.stage == "transfer" and young):
            self._bar(stage).update(progress)

    def _ask_for_consent(self, consent: ConsentNeeded) -> None:
        stage = self._stages.setdefault("provision", _Stage())
        stage.text, self._latest = f"Waiting for consent to use {consent.resource}", "provision"
        text = f"Open this link to let the runtime use {consent.resource}. Each new one asks once."
        text += f"\n{consent.url}"
        if self.has_widgets:
            self._bar(stage).ask_for_consent(consent)
            self._publish(_widget_bundle(self._bar(stage), text), stage, update=True)
        else:
            self.say(text)

    def _bar(self, stage: _Stage) -> StageBar:
        if stage.bar is None:
            stage.bar = StageBar()
            self._publish(_widget_bundle(stage.bar, stage.text), stage)
        return stage.bar

    def _end(self, name: Stage, text: str, colour: str, details: Sequence[str] = ()) -> None:
        stage, bundle = self._stages.pop(name, None), self._bundle(text, colour, details)
        if stage and stage.bar:
            self._publish(bundle, stage, update=True)
            stage.bar.close()
        elif text:
            self._publish(bundle)

    def _bundle(self, text: str, colour: str, details: Sequence[str] = ()) -> dict[str, Any]:
        text, *details = (for_notebook(each, self._is_automatic) for each in (text, *details))
        return {"text/plain": text, "text/html": style.line(text, colour, details)} if text else {}

    def _publish(
        self, data: dict[str, Any], stage: _Stage | None = None, update: bool = False
    ) -> None:
        transient = {"display_id": stage.display_id} if stage else None
        self._shell.display_pub.publish(data, {}, transient=transient, update=update)


def _widget_bundle(bar: StageBar, text: str) -> dict[str, Any]:
    return dict(bar.widget._repr_mimebundle_()) | {"text/plain": text}
