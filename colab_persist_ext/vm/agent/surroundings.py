"""The working directory, environment and importable modules that a project's cells see."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType


class Surroundings:
    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._generation: str | None = None
        self._uploads: str | None = None

    def enter(
        self, generation: str, uploads: str, changed: list[str], environment: dict[str, str]
    ) -> None:
        """Catch up with restores and uploads. `changed` names the modules that they replaced."""
        restored = generation != self._generation
        if restored:
            os.chdir(self._workspace)  # A restore puts a new folder in the old one's place.
            os.environ.update(environment)
        if restored or uploads != self._uploads:
            self._generation, self._uploads = generation, uploads
            for folder in (self._workspace / "src", self._workspace):
                if folder.is_dir() and str(folder) not in sys.path:
                    sys.path.insert(0, str(folder))
            importlib.invalidate_caches()
            self._reload(None if restored else set(changed))

    def _reload(self, changed: set[str] | None) -> None:
        for module in reversed(list(sys.modules.values())):  # Imported later, so needed earlier.
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if not isinstance(file, str) or not file.startswith(f"{self._workspace}{os.sep}"):
                continue
            if file.endswith(".py") and (changed is None or file in changed):
                _reload_in_place(module)


def _reload_in_place(module: ModuleType) -> None:
    """Also updates the functions, classes and instances that cells already hold."""
    from IPython.extensions.autoreload import superreload

    try:
        superreload(module)
    except Exception as error:
        # Dropping it makes the next import fail in the open, instead of running the old code.
        sys.modules.pop(module.__name__, None)
        print(f"The edited module {module.__name__} did not reload: {error!r}", file=sys.stderr)
