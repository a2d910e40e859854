"""`%colab_status`: a card for each runtime, with buttons that act on it."""

import itertools
import math
import threading
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import ConsentNeeded, Event, Notice, Progress, Receipt
from colab_persist_ext.manager.results import RuntimeStatus, Status
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.notebook.progress import StageBar
from colab_persist_ext.presentation import dashboard_html, style
from colab_persist_ext.presentation.remedies import for_notebook, worded
from colab_persist_ext.presentation.text import status_text

_CARD = {
    "border": "1px solid var(--jp-border-color2, #8884)",
    "padding": "10px 12px",
    "margin": "0 0 6px",
    "max_width": "760px",
}


_POLL_SECONDS = 2
_SETTLE_SECONDS = 0.5  # A click made during a cell arrives just after it, and must be ignored.
_BUSY = "This notebook is running a cell, so its buttons are off. Interrupt the cell to use them."


class Dashboard:
    """A live widget, below a static copy that it hides. A saved notebook shows the copy."""

    def __init__(
        self, shell: Any, manager: SessionManager, project: str | None, status: Status
    ) -> None:
        self._shell, self._manager, self._project, self._status = shell, manager, project, status
        self._mark = f"colab-status-{uuid.uuid4().hex[:8]}"
        self._cards: dict[str, _Card] = {}
        self._free_at = math.inf  # When this kernel last finished a cell.
        self._is_acting = self._is_closed = False
        self._seen_at = time.time()
        self._wake = threading.Event()
        self._drawing = threading.RLock()
        self._stack, self._footer = ipywidgets.VBox(), ipywidgets.HTML()
        self._log = ipywidgets.VBox()  # The receipts of the last button pressed, and its progress.
        self._bar: StageBar | None = None
        self._widget = ipywidgets.VBox([self._stack, self._footer, self._log])
        self._widget.add_class(f"{self._mark}-live")
        self._beats = itertools.count()
        self._publish_static(update=False)
        self._draw()
        bundle = self._widget._repr_mimebundle_() | {"text/plain": ""}
        shell.display_pub.publish(bundle, {}, transient={"display_id": f"{self._mark}-live"})
        shell.events.register("pre_run_cell", self._note_busy)
        shell.events.register("post_run_cell", self._note_free)
        threading.Thread(target=self._poll, daemon=True).start()

    def close(self) -> None:
        """Remove the live widget, which leaves the static copy on show."""
        self._shell.events.unregister("pre_run_cell", self._note_busy)
        self._shell.events.unregister("post_run_cell", self._note_free)
        self._is_closed = True
        self._wake.set()
        transient = {"display_id": f"{self._mark}-live"}
        self._shell.display_pub.publish({}, {}, transient=transient, update=True)
        self._widget.close()

    @property
    def _is_free(self) -> bool:
        return time.monotonic() > self._free_at + _SETTLE_SECONDS

    def _note_busy(self, cell: object) -> None:
        self._free_at = math.inf
        self._draw()
        self._wake.set()

    def _note_free(self, result: object) -> None:
        self._free_at = time.monotonic()
        self._wake.set()

    def _poll(self) -> None:
        """Look every few seconds, also with no runtime up: a terminal may start one."""
        while True:
            if was_woken := self._wake.wait(_POLL_SECONDS):
                self._wake.clear()
                time.sleep(_SETTLE_SECONDS * 1.1)
            if self._is_closed:
                return
            with logged(ColabPersistError):  # The "As of" line then shows that the figures are old.
                glance = self._manager.glance(self._status, project=self._project)
                status = worded(glance, for_notebook)
                if status == self._status and not (status.runtimes or was_woken):
                    continue  # Each update would mark the notebook as edited.
                self._status, self._seen_at = status, time.time()
                self._publish_static(update=True)
            self._draw()

    def _publish_static(self, update: bool) -> None:
        moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self._seen_at))
        bundle = {
            "text/plain": f"{status_text(self._status)}\nAs of {moment}.",
            "text/html": dashboard_html.static_copy(self._status, moment, self._mark),
        }
        self._shell.display_pub.publish(
            bundle, {}, transient={"display_id": self._mark}, update=update
        )

    def _draw(self) -> None:
        with self._drawing:
            status = self._status
            self._cards = {
                r.id: self._cards.get(r.id) or _Card(partial(self._press, r))
                for r in status.runtimes
            }
            for runtime in status.runtimes:
                self._cards[runtime.id].show(runtime, self._is_free and not self._is_acting)
            self._stack.children = [card.widget for card in self._cards.values()]
            freshness = f"As of {time.strftime('%H:%M:%S', time.localtime(self._seen_at))}"
            if status.runtimes and not self._is_free:
                freshness += f". {_BUSY}"
            footer = dashboard_html.account(status, freshness)
            if status.runtimes:
                footer += dashboard_html.expire(f"{self._mark}-live", next(self._beats))
            self._footer.value = footer + dashboard_html.hide_static_copy(self._mark)

    def _press(self, runtime: RuntimeStatus, action: str) -> None:
        if not self._is_free:
            self._say("That click came during a cell, so nothing was done.", style.WARN)
        elif not self._is_acting:
            self._is_acting, self._log.children = True, []
            self._draw()
            threading.Thread(target=self._act, args=(runtime, action), daemon=True).start()

    def _act(self, runtime: RuntimeStatus, action: str) -> None:
        try:
            now = self._manager.glance(self._status, project=self._project)
            if any(present.id == runtime.id for present in now.runtimes):
                getattr(self._manager, action)(runtime=runtime.name, listener=self._listen)
            else:
                self._say("That runtime has already gone, so nothing was done.", style.WARN)
        except ColabPersistError as error:
            self._say(str(error), style.BAD)
        finally:
            self._is_acting = False
            self._wake.set()

    def _listen(self, event: Event) -> None:
        if isinstance(event, Progress | ConsentNeeded):
            if self._bar is None:
                self._bar = StageBar()
                self._log.children += (self._bar.widget,)
            if isinstance(event, Progress):
                self._bar.update(event)
            else:
                self._bar.ask_for_consent(event)
        elif isinstance(event, Receipt):
            self._say(event.text, style.GOOD if event.ok else style.BAD)
        elif isinstance(event, Notice):
            self._say(event.text, style.WARN if event.warning else style.ACCENT)

    def _say(self, text: str, colour: str) -> None:
        if self._bar:
            self._log.children = self._log.children[:-1]
            self._bar.close()
            self._bar = None
        if text:
            self._log.children += (ipywidgets.HTML(style.line(for_notebook(text), colour)),)


class _Card:
    """The card of one runtime. A redraw reuses its widgets, so that no click is lost."""

    def __init__(self, press: Callable[[str], None]) -> None:
        self._title, self._body = ipywidgets.HTML(layout={"flex": "1"}), ipywidgets.HTML()
        self._save, self._stop = (
            ipywidgets.Button(
                description=name, icon=name.lower(), layout={"width": "84px", "flex": "none"}
            )
            for name in ("Save", "Stop")
        )
        self._stop.button_style, self._stop.tooltip = "danger", "Save, release, and verify"
        self._save.on_click(lambda _: press("save"))
        self._stop.on_click(lambda _: press("stop"))
        header = ipywidgets.HBox(
            [self._title, self._save, self._stop], layout={"align_items": "center"}
        )
        self.widget = ipywidgets.VBox([header, self._body], layout=_CARD)

    def show(self, runtime: RuntimeStatus, can_act: bool) -> None:
        self._title.value = dashboard_html.title(runtime)
        self._body.value = dashboard_html.details(runtime)
        self._save.disabled = not (can_act and runtime.state == "running")
        self._stop.disabled = not can_act
