"""A process that releases the machines of abandoned requests as they appear, and then ends.

Its one argument holds the settings, as JSON.
"""

import json
import sys
import time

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
    with ledger.lock("late.grants"):  # One at a time is enough.
        # Awake time, so that a laptop that has slept looks once more.
        deadline, pause = time.monotonic() + 2 * INTENT_SECONDS, 0.5
        while ledger.allocations(_UNWANTED) and time.monotonic() < deadline:
            time.sleep(pause := min(pause * 1.3, _LONGEST_PAUSE_SECONDS))
            machines.reconcile(ignore, states=_UNWANTED)


if __name__ == "__main__":
    watch(Settings(**json.loads(sys.argv[1])))
