"""What a runtime was asked to be. It is kept in a file, for any supervisor that comes later."""

import json
import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.locks import Lock
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.records import Policy, Setup


class Terms:
    def __init__(self, file: Path) -> None:
        stored = json.loads(file.read_bytes())
        self._file = file
        self._born: float = stored["born"]
        self._lock = Lock()  # For replacing `setup`.
        self.setup = wire.decode(Setup, stored["setup"])

    @staticmethod
    def propose(file: Path, setup: Setup) -> bool:
        """Record `setup`, unless an earlier client has. Returns whether this one was first."""
        if is_first := not file.exists():
            write_atomically(file, wire.dumps({"setup": setup, "born": time.time() - setup.age}))
        return is_first

    @property
    def policy(self) -> Policy:
        return self.setup.policy

    @property
    def seconds_left(self) -> float:
        """Until the limit on time or on units."""
        policy = self.policy
        limits = [policy.max_seconds or math.inf]
        if policy.max_units and policy.hourly_rate:
            limits.append(policy.max_units / policy.hourly_rate * 3600)
        if policy.budget_seconds is not None:
            limits.append(policy.budget_seconds)
        return min(limits) - self.age

    @property
    def age(self) -> float:
        return time.time() - self._born

    def configure(self, changes: dict[str, Any]) -> None:
        with self._lock:
            policy = wire.decode(Policy, vars(self.policy) | changes)
            self.setup = replace(self.setup, policy=policy)
            write_atomically(self._file, wire.dumps({"setup": self.setup, "born": self._born}))
