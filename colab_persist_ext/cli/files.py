"""The commands that list and copy a project's files."""

import os
from argparse import Namespace
from pathlib import Path

from colab_persist_ext.cli.command import Manager, command
from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.presentation import flags
from colab_persist_ext.presentation.flags import Flag, where_of
from colab_persist_ext.presentation.tables import files_table


@command("ls", flags.LS)
def ls(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """List a project's files: on its runtime, or else in its newest checkpoint."""
    listing = manager.files(
        options.path, at=options.at, listener=terminal.listen, **where_of(options)
    )
    return Answer(listing, files_table(listing).text)


@command("get", flags.GET)
def get(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Copy files out of the workspace, or out of its newest checkpoint."""
    copied = manager.get(
        options.remote,
        options.local,
        at=options.at,
        overwrite=options.overwrite,
        listener=terminal.report,
        **where_of(options),
    )
    return Answer(copied)


@command(
    "put", flags.PUT, Flag("paths", metavar="PATH", nargs="+"), usage="[options] LOCAL... [REMOTE]"
)
def put(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Copy files into the workspace of a running runtime."""
    *paths, last = options.paths
    # If the last path is a local file, a shell has expanded a glob, and there is no REMOTE.
    remote = last if paths and not os.path.isfile(last) else None
    paths += [last] * (remote is None)
    results = [
        manager.put(
            path,
            f"{remote}/{Path(path).name}" if remote and len(paths) > 1 else remote,
            overwrite=options.overwrite,
            listener=terminal.report,
            **where_of(options),
        )
        for path in paths
    ]
    return Answer({"transfers": results})
