"""A process that releases the machines of abandoned requests as they appear, and then ends.

Its one argument holds the settings, as JSON.
"""

import json
import sys

from filelock import FileLock

from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.events import ignore
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.states import State
from colab_persist_ext.manager.lifecycle.machines import INTENT_SECONDS, Machines
from colab_persist_ext.manager.settings import Settings

_UNWANTED = (State.ABANDONED, State.UNVERIFIED)
_LONGEST_PAUSE_SECONDS = 10


def watch(settings: Settings) -> None:
    ledger = Ledger(settings.home_path, settings.provider)
    machines = Machines(settings, ledger)
    with FileLock(ledger.home / "locks" / f"{ledger.provider}-late.grants.lock"):  # One is enough.
        # It counts the time awake, so a laptop that has slept looks once more.
        for _ in Backoff(0.5, _LONGEST_PAUSE_SECONDS, 2 * INTENT_SECONDS).attempts():
            if not ledger.allocations(_UNWANTED):
                return
            machines.reconcile(ignore, states=_UNWANTED)


if __name__ == "__main__":
    watch(Settings(**json.loads(sys.argv[1])))
