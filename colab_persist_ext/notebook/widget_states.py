"""Translates a widget's state between ipywidgets 7, which Colab has, and the page's version 8."""

from collections.abc import Sequence
from typing import Any

import ipywidgets

Data = dict[str, Any]
State = dict[str, Any]

_PAGE_VERSIONS = {
    "@jupyter-widgets/base": ipywidgets._version.__jupyter_widgets_base_version__,
    "@jupyter-widgets/controls": ipywidgets._version.__jupyter_widgets_controls_version__,
    "@jupyter-widgets/output": ipywidgets._version.__jupyter_widgets_output_version__,
}
_RENAMED = {"description_tooltip": "tooltip", "_playing": "playing", "_repeat": "repeat"}


class Translation:
    """Rewrites one widget's messages. Subclasses handle the models whose shape changed.

    What to rename is read from the widget's first state, so a widget of version 8 passes unchanged.
    """

    def __init__(self, first: State) -> None:
        # A ToggleButton has both kinds of tooltip, and shows the one that 8 kept.
        self._renamed = {
            old: new for old, new in _RENAMED.items() if old in first and new not in first
        }

    def to_page(self, data: Data, buffers: Sequence[bytes]) -> tuple[Data, Sequence[bytes]]:
        state = {self._renamed.get(name, name): value for name, value in data["state"].items()}
        for side in ("_model", "_view"):
            if version := _PAGE_VERSIONS.get(state.get(f"{side}_module", "")):
                state[f"{side}_module_version"] = version
        if "_model_name" in state and "description_tooltip" in data["state"]:
            # Version 7 always allowed HTML. The page sanitizes it.
            state["description_allow_html"] = True
        self._upgrade(state)
        return data | {"state": state}, buffers

    def to_runtime(self, data: Data) -> Data:
        """Translate a message from the page. Its buffers need no change."""
        old_names = {new: old for old, new in self._renamed.items()}
        state = {old_names.get(name, name): value for name, value in data["state"].items()}
        self._downgrade(state)
        return data | {"state": state}

    def _upgrade(self, state: State) -> None:
        """Change a whole or partial state from 7's shape to 8's."""

    def _downgrade(self, state: State) -> None:
        """Change the parts of a state that the page can set from 8's shape back to 7's."""


class _Titled(Translation):
    """Tab and Accordion: titles by position became a list."""

    def _upgrade(self, state: State) -> None:
        if "_titles" in state:
            titles = {int(index): title for index, title in state.pop("_titles").items()}
            state["titles"] = [titles.get(i) or "" for i in range(max(titles, default=-1) + 1)]

    def _downgrade(self, state: State) -> None:
        if "titles" in state:
            state["_titles"] = {str(i): title for i, title in enumerate(state.pop("titles"))}


class _Layout(Translation):
    """Layout: one border became four, and three kinds of overflow became one."""

    def __init__(self, first: State) -> None:
        super().__init__(first)
        self._overflows: State = dict.fromkeys(("overflow", "overflow_x", "overflow_y"))

    def _upgrade(self, state: State) -> None:
        if "border" in state:
            sides = ("border_top", "border_right", "border_bottom", "border_left")
            state |= dict.fromkeys(sides, state.pop("border"))
        if changed := {name: state.pop(name) for name in self._overflows if name in state}:
            self._overflows |= changed
            both, x, y = self._overflows.values()
            axes = (both or "visible").split()
            state["overflow"] = f"{x or axes[0]} {y or axes[-1]}" if x or y else both


class _Link(Translation):
    """`jslink` names an attribute at each end."""

    def _upgrade(self, state: State) -> None:
        for end in ("source", "target"):
            if state.get(end):
                widget, name = state[end]
                state[end] = [widget, _RENAMED.get(name, name)]


class _Upload(Translation):
    """FileUpload: 8 has one list of files, and 7 has contents, metadata and a counter."""

    def __init__(self, first: State) -> None:
        super().__init__(first)
        self._count = 0

    def to_page(self, data: Data, buffers: Sequence[bytes]) -> tuple[Data, Sequence[bytes]]:
        # The page only counts the files, so their contents stay behind.
        return super().to_page(data | {"buffer_paths": []}, ())

    def to_runtime(self, data: Data) -> Data:
        paths = [["data", index] for _, index, _ in data.get("buffer_paths", ())]
        return super().to_runtime(data | {"buffer_paths": paths})

    def _upgrade(self, state: State) -> None:
        state.pop("data", None)
        if "metadata" in state:
            state["value"] = state.pop("metadata")
        if "_counter" in state:
            self._count = state.pop("_counter")
            if not self._count:  # This is how code for 7 resets the button.
                state["value"] = []

    def _downgrade(self, state: State) -> None:
        if "value" in state:
            files = state.pop("value")
            self._count += len(files)
            metadata = [
                {key: file[key] for key in ("name", "type", "size")}
                | {"lastModified": file["last_modified"]}
                for file in files
            ]
            state |= {"_counter": self._count, "data": [None] * len(files), "metadata": metadata}


_RESHAPED: dict[str, type[Translation]] = {
    "AccordionModel": _Titled,
    "DirectionalLinkModel": _Link,
    "FileUploadModel": _Upload,
    "LayoutModel": _Layout,
    "LinkModel": _Link,
    "TabModel": _Titled,
}


def translation_for(first: State) -> Translation:
    """The translation for the widget that opens with this state."""
    is_standard = first.get("_model_module") in _PAGE_VERSIONS
    if is_standard and first.get("_model_module_version", "").startswith("1."):
        return _RESHAPED.get(first.get("_model_name", ""), Translation)(first)
    return Translation(first)
