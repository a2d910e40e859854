"""Colab's own `!command` and `%sx`."""

import importlib.metadata
import re
import sys
import uuid

from google.colab import _system_commands
from ipykernel.zmqshell import ZMQInteractiveShell


class Shell(ZMQInteractiveShell):
    def system(self, cmd):
        _warn_of_loaded_packages(self, cmd, _system_commands.system(self, cmd))

    def getoutput(self, cmd, split=True, depth=0):
        printed = _system_commands.getoutput(self, cmd, split, depth)
        _warn_of_loaded_packages(self, cmd, printed.nlstr)
        return printed


def _warn_of_loaded_packages(shell, command, printed):
    if not re.match(r"\s*pip[23]?\s+install", command):
        return
    releases = " ".join(re.findall(r"Successfully installed (.*)", printed)).split()
    installed = {release.rpartition("-")[0] for release in releases}
    owners = importlib.metadata.packages_distributions() if installed else {}
    loaded = sorted(name for name in owners.keys() & sys.modules if installed & {*owners[name]})
    if loaded:
        warning = {"pip_warning": {"packages": loaded}, "id": uuid.uuid4().hex}
        shell.display_pub.publish({"application/vnd.colab-display-data+json": warning})
