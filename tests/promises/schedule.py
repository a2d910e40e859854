"""What a seed stands for: calls from two clients, and the faults that strike during them."""

import random
from dataclasses import dataclass

STEPS = 10
CALLS = {"run": 10, "save": 3, "stop": 2, "run_and_stop": 1, "switch": 1, "status": 2, "misuse": 1}
CALLS |= {"train": 3, "poison": 1, "job": 2, "sweep": 1, "put": 2, "copy": 1, "remove": 1}
# These wait for the runtime to release itself, so nothing else may keep it up meanwhile.
DEPARTURES = ("idle_out", "spend_budget")
FAULTS = {
    "kill": 5,
    "reclaim": 2,
    "lose_replies": 3,
    "drop_websockets": 3,
    "expire_tokens": 3,
    "fail_flush": 3,
    "kill_mount": 2,
    "fill_drive": 1,
    "kill_supervisor": 1,
    "break_listing": 2,
    "omit_from_listing": 1,
    "ignore_release": 2,
    "lose_assignment": 1,
    "grant_other_hardware": 1,
    "interrupt": 4,
    "nap": 2,
    "slow_line": 1,
    "fill_disk": 1,
    "restart_server": 2,
}
# These lie in wait for one kind of request, so they are there from the start of their step.
_LURKING = ("fail_flush", "ignore_release", "lose_assignment", "grant_other_hardware", "fill_disk")
# Where a fault has something to strike. The others can strike anywhere.
_TARGETS = {
    "fail_flush": ("save", "stop", "run_and_stop", "switch"),
    "fill_drive": ("save", "stop", "run_and_stop", "switch"),
    "ignore_release": ("stop", "run_and_stop", "switch"),
}


@dataclass(frozen=True)
class Step:
    """`calls` maps a client to its call; two are made at once.

    The fault strikes as the stand-in gets the step's message number `moment`. With 0 it strikes
    before the step, and after it if there are not that many messages.
    """

    calls: dict[str, str]
    fault: str | None = None
    moment: int = 0


def plan(seed):
    chance = random.Random(seed)
    steps, cold = [], True
    if chance.random() < 0.1:
        steps.append(Step({"A": "inherit"}))
    for _ in range(STEPS):
        clients = chance.sample("AB", 2 if chance.random() < 0.25 else 1)
        calls = {client: _pick(chance, CALLS) for client in clients}
        if not steps:
            calls[clients[0]] = "run"
        elif chance.random() < 0.1:
            steps.append(Step({clients[0]: chance.choice(DEPARTURES)}))
            cold = True
            continue
        fitting = {
            fault: weight
            for fault, weight in FAULTS.items()
            if set(calls.values()) & set(_TARGETS.get(fault, CALLS))
        }
        fault = _pick(chance, fitting) if chance.random() < 0.6 else None
        # Starting a runtime takes some thirty messages, and a call to one that is up a handful.
        moment = 0 if fault in _LURKING else chance.randrange(30 if cold else 6)
        steps.append(Step(calls, fault, moment if fault else 0))
        cold = fault == "reclaim" or bool({"stop", "run_and_stop", "poison"} & set(calls.values()))
    return steps


def _pick(chance, weights):
    return chance.choices(list(weights), list(weights.values()))[0]
