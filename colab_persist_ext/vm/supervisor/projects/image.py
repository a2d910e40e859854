"""Which image a checkpoint was made on, and how this runtime's differs from it."""

import json
import os
import platform
from pathlib import Path

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.events import format_names

FILE = "image.json"
_NOTABLE = ("torch", "jax", "tensorflow", "transformers", "numpy", "pandas", "scikit-learn")


class RuntimeImage:
    """`packages` has those that the machine came with, each with its requirement."""

    def __init__(self, pinned: str | None, packages: dict[str, str]) -> None:
        self._pinned, self._tag = pinned, os.environ.get("COLAB_RELEASE_TAG")
        self._versions = {"Python": platform.python_version()}
        self._versions |= {name: text.partition("==")[2] for name, text in packages.items()}
        self._text = json.dumps({"pinned": pinned, "tag": self._tag, "versions": self._versions})

    def is_recorded(self, state: Path) -> bool:
        return (state / FILE).exists() and (state / FILE).read_text() == self._text

    def record(self, state: Path) -> None:
        write_atomically(state / FILE, self._text)

    def changes_since(self, state: Path) -> list[str]:
        if not (state / FILE).exists():
            return []
        then = json.loads((state / FILE).read_bytes())
        order = {name: place for place, name in enumerate(("Python", *_NOTABLE))}
        names = sorted(then["versions"], key=lambda name: (order.get(name, len(order)), name))
        changed = [
            f"{name} {then['versions'][name]} to {self._versions.get(name, 'none')}"
            for name in names
            if then["versions"][name] != self._versions.get(name)
        ]
        before, now = then["pinned"] or then["tag"], self._pinned or self._tag
        if not changed and before == now:
            return []
        text = f"The image was {before or 'not pinned'}, and is now {now or 'the latest'}."
        back = then["pinned"] and remedy(
            "{} goes back.", "SessionManager", runtime_version=then["pinned"]
        )
        return [
            Advice(text, changed and f"Changed: {format_names(changed)}.", back, kind="other_image")
        ]
