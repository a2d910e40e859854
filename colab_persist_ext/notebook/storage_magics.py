"""The magics for checkpoints, files and datasets."""

from argparse import Namespace
from pathlib import Path

from IPython.core.magic import magics_class

from colab_persist_ext.datasets import plan
from colab_persist_ext.errors import CheckpointError
from colab_persist_ext.events import format_count
from colab_persist_ext.notebook.base import ManagerMagics, magic
from colab_persist_ext.notebook.view import CellView
from colab_persist_ext.presentation import flags
from colab_persist_ext.presentation.flags import Flag, where_of
from colab_persist_ext.presentation.tables import files_table, history_table
from colab_persist_ext.presentation.text import plan_text


@magics_class
class StorageMagics(ManagerMagics):
    @magic(flags.SAVE)
    def colab_save(self, options: Namespace, view: CellView) -> None:
        """Make a durable checkpoint of every project on the runtime, which stays usable.

        %colab_save -m "before the sweep"
        """
        self.manager.save(options.message, runtime=options.runtime, listener=view)

    @magic(flags.CHECKPOINTS)
    def colab_checkpoints(self, options: Namespace, view: CellView) -> None:
        """List a project's checkpoints, newest first."""
        history = self.manager.checkpoints(
            verify=options.verify, prune=options.prune, listener=view, **where_of(options)
        )
        view.show(history_table(history))
        if history.verification and (damaged := history.verification.damaged):
            raise CheckpointError(
                f"{format_count(len(damaged), 'checkpoint')} cannot be restored. Use another, or "
                "run %colab_save to store the workspace afresh."
            )

    @magic(flags.RESTORE, flags.TO, flags.REPLACE)
    def colab_restore(self, options: Namespace, view: CellView) -> None:
        """Restore a checkpoint into an empty workspace, or into a local folder.

        %colab_restore 3fa9 --replace
        %colab_restore --to results
        """
        self.manager.restore(
            options.snapshot,
            to=options.to,
            replace=options.replace,
            listener=view,
            **where_of(options),
        )

    @magic(flags.PUT, Flag("local", metavar="LOCAL"), Flag("remote", nargs="?", metavar="REMOTE"))
    def colab_put(self, options: Namespace, view: CellView) -> None:
        """Copy a file or a folder into the workspace.

        %colab_put "my data.csv" data/train.csv
        """
        self.manager.put(
            options.local,
            options.remote,
            listener=view,
            overwrite=options.overwrite,
            **where_of(options),
        )

    @magic(flags.GET)
    def colab_get(self, options: Namespace, view: CellView) -> None:
        """Copy a file, a folder or a glob out of the workspace, or of its newest checkpoint.

        %colab_get outputs results
        """
        self.manager.get(
            options.remote,
            options.local,
            at=options.at,
            listener=view,
            overwrite=options.overwrite,
            **where_of(options),
        )

    @magic(flags.LS)
    def colab_ls(self, options: Namespace, view: CellView) -> None:
        """List files of the workspace, or with no runtime up, of its newest checkpoint.

        %colab_ls outputs/*.png
        """
        listing = self.manager.files(
            options.path, at=options.at, listener=view, **where_of(options)
        )
        view.show(files_table(listing))

    @magic(flags.PLAN)
    def colab_plan(self, options: Namespace, view: CellView) -> None:
        """Check a dataset's manifest and size it up, with no sign-in, runtime or Drive."""
        found = plan(Path(options.manifest).expanduser(), options.cache_gib, options.reserve_gib)
        print(plan_text(found))
