"""The magics for whole projects, what they have cost, and sweeps."""

from argparse import Namespace

from IPython.core.magic import magics_class

from colab_persist_ext.manager.arguments import is_notebook, parse_duration
from colab_persist_ext.manager.results import Sweep
from colab_persist_ext.notebook.base import ManagerMagics, magic
from colab_persist_ext.notebook.view import CellView
from colab_persist_ext.presentation import flags, style
from colab_persist_ext.presentation.flags import Flag, sweep_of
from colab_persist_ext.presentation.tables import (
    projects_table,
    spending_chart,
    spending_table,
    trials_table,
)
from colab_persist_ext.presentation.text import sweep_notes

_ROWS = Flag("-o", dest="rows", metavar="NAME", help="a variable for rows that make a DataFrame")


@magics_class
class ProjectMagics(ManagerMagics):
    @magic()
    def colab_projects(self, options: Namespace, view: CellView) -> None:
        """List your projects. colab-persist projects copies, removes and imports them."""
        view.show(projects_table(self.manager.projects(listener=view)))

    @magic(flags.USAGE)
    def colab_usage(self, options: Namespace, view: CellView) -> None:
        """Show time and units by day, project and hardware."""
        spending = self.manager.spending(parse_duration(options.since))
        view.show(spending_table(spending), above=spending_chart(spending))

    @magic(flags.SWEEP, _ROWS, takes_arguments=True)
    def colab_sweep(self, options: Namespace, view: CellView) -> None:
        """Run a script or a notebook once for each combination, then save and release.

        %colab_sweep --grid lr=1e-3,1e-4 --grid rank=4,8 -o rows train.py
        """
        is_own = is_notebook(options.script) and not options.project_was_named
        done = self.manager.sweep(
            options.script,
            project=None if is_own else options.project,
            hardware=options.hardware,
            wait=options.wait,
            caller=self.context.caller,
            listener=view,
            **sweep_of(options),
        )
        show_sweep(done, view)
        if options.rows:
            self.shell.user_ns[options.rows] = done.rows


def show_sweep(sweep: Sweep, view: CellView) -> None:
    view.show(trials_table(sweep.trials))
    for text in sweep_notes(sweep):
        view.say(text, style.WARN)
