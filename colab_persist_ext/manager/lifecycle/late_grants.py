"""A process that releases the machines of abandoned requests as they appear, and then ends.

Its one argument holds the settings, as JSON.
"""

import json
import sys
import time

from colab_persist_ext.events import ignore
from colab_persist_ext.manager.context import ClientContext
from colab_persist_ext.manager.ledger.database import State
from colab_persist_ext.manager.lifecycle.machines import INTENT_SECONDS, reconcile
from colab_persist_ext.manager.settings import Settings

_UNWANTED: tuple[State, ...] = ("abandoned", "unverified")
_LONGEST_PAUSE_SECONDS = 10


def watch(context: ClientContext) -> None:
    with context.lock("late.grants"):  # One at a time is enough.
        # Awake time, so that a laptop that has slept looks once more.
        deadline, pause = time.monotonic() + 2 * INTENT_SECONDS, 0.5
        while context.allocations(_UNWANTED) and time.monotonic() < deadline:
            time.sleep(pause := min(pause * 1.3, _LONGEST_PAUSE_SECONDS))
            reconcile(context, ignore, states=_UNWANTED)


if __name__ == "__main__":
    watch(ClientContext(Settings(**json.loads(sys.argv[1]))))
