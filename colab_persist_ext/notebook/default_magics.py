"""The magics that set what a notebook's later cells and magics do."""

from argparse import Namespace
from typing import Any

from IPython.core.magic import magics_class

from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.notebook.base import ManagerMagics, magic
from colab_persist_ext.notebook.context import NotebookContext
from colab_persist_ext.notebook.routing import CellRouter
from colab_persist_ext.notebook.view import CellView
from colab_persist_ext.presentation import flags
from colab_persist_ext.presentation.flags import switch

DEFAULTS = (flags.WORK, flags.SOURCE, flags.RETRIES)
_OFF = switch("--off", "run cells here again")


@magics_class
class DefaultMagics(ManagerMagics):
    def __init__(
        self, shell: Any, manager: SessionManager, context: NotebookContext, router: CellRouter
    ) -> None:
        super().__init__(shell, manager, context)
        self._router = router

    @magic(DEFAULTS, takes_defaults=False)
    def colab_use(self, options: Namespace, view: CellView) -> None:
        """Set the defaults of this notebook's later magics, in place of those that it set before.

        %colab_use --gpu T4 -p thesis --source . --secret HF_TOKEN
        """
        self.context.choose("use", options)
        view.say(f"Later magics use {self._describe()}.")

    @magic(DEFAULTS, _OFF, takes_defaults=False)
    def colab_auto(self, options: Namespace, view: CellView) -> None:
        """Run every later cell on the runtime, in /content, but for those that start with %%local.

        The project is named after the notebook unless you give one.

            %colab_auto --gpu L4
        """
        self.context.choose("auto", options)
        self.context.is_automatic = not options.off
        if options.off:
            view.say("Cells run on this computer again. %colab_stop releases any runtime.")
            return
        view.say(f"Cells now run remotely, with {self._describe()}. %%local keeps one here.")
        self._router.take_over_running_cell()

    def _describe(self) -> str:
        chosen = self.context.defaults
        parts = [f"project {chosen['project'] or self.manager.project!r}"]
        parts += [f"runtime {chosen['runtime']!r}"] * (chosen["runtime"] != "default")
        parts += [str(chosen["hardware"])] * bool(chosen["hardware"])
        parts += [f"the code in {chosen['source']}"] * bool(chosen["source"])
        parts += [f"up to {chosen['retries']} retries"] * bool(chosen["retries"])
        return ", ".join(
            [*parts, *(f"the secret {name}" for name in chosen["secret"] if name.isupper())]
        )
