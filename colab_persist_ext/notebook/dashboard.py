"""`%colab_status`: a card for each runtime, with buttons that act on it."""

import functools
from collections.abc import Callable
from typing import Any

import ipywidgets

from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.events import ConsentNeeded, Event, Notice, Progress, Receipt
from colab_persist_ext.manager.results import RuntimeStatus, Status
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.notebook.progress import StageBar
from colab_persist_ext.presentation import dashboard_html, style
from colab_persist_ext.presentation.remedies import for_notebook, worded

_CARD = {
    "border": "1px solid var(--jp-border-color2, #8884)",
    "padding": "10px 12px",
    "margin": "0 0 6px",
    "max_width": "760px",
}


class Dashboard:
    def __init__(self, manager: SessionManager, project: str | None, status: Status) -> None:
        self._manager = manager
        self._project = project
        self._cards = ipywidgets.VBox()
        self._log = ipywidgets.VBox()  # The receipts of the last button pressed, and its progress.
        self._bar: StageBar | None = None
        self._buttons: list[ipywidgets.Button] = []
        self.widget = ipywidgets.VBox([self._cards, self._log])
        self._draw(status)

    def _draw(self, status: Status) -> None:
        self._buttons = []
        refresh = self._button("Refresh", "refresh", lambda: None)
        footer = ipywidgets.HBox(
            [ipywidgets.HTML(dashboard_html.account(status), layout={"flex": "1"}), refresh],
            layout={"max_width": _CARD["max_width"]},
        )
        self._cards.children = [*map(self._card, status.runtimes), footer]

    def _card(self, runtime: RuntimeStatus) -> ipywidgets.Widget:
        call: dict[str, Any] = {"runtime": runtime.name, "listener": self._listen}
        save = self._button("Save", "save", functools.partial(self._manager.save, **call))
        stop = self._button("Stop", "stop", functools.partial(self._manager.stop, **call))
        save.disabled = runtime.state != "running"
        stop.button_style, stop.tooltip = "danger", "Save, release, and verify"
        title = ipywidgets.HTML(dashboard_html.title(runtime), layout={"flex": "1"})
        body = ipywidgets.HTML(dashboard_html.details(runtime))
        header = ipywidgets.HBox([title, save, stop], layout={"align_items": "center"})
        return ipywidgets.VBox([header, body], layout=_CARD)

    def _button(self, text: str, icon: str, action: Callable[[], object]) -> ipywidgets.Button:
        button = ipywidgets.Button(description=text, icon=icon, layout={"width": "92px"})
        button.on_click(lambda _: self._press(action))
        self._buttons.append(button)
        return button

    def _press(self, action: Callable[[], object]) -> None:
        self._log.children = []
        for button in self._buttons:
            button.disabled = True
        try:
            action()
        except ColabPersistError as error:
            self._say(str(error), style.BAD)
        finally:
            self._draw(worded(self._manager.status(project=self._project), for_notebook))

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
