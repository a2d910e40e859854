"""Translates between Colab's JSON and our machines, hardware and refusals."""

import math
import time
import uuid
from collections.abc import Mapping
from typing import Any

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.errors import AllocationRefusedError, InvalidRequestError
from colab_persist_ext.providers.base import Machine
from colab_persist_ext.providers.colab.tunnel import Reply
from colab_persist_ext.providers.hardware import CPU, TPUS, Hardware

_BY_OUTCOME = {
    1: "your account has no quota for this kind of runtime. "
    "Add compute units in Colab, or choose other hardware, such as a CPU.",
    2: "your account has used up its time for now. Wait some hours, or add compute units in Colab.",
    5: "your account is blocked from Colab. Open Colab in a browser to see why, and how to appeal.",
}
_BY_STATUS = {
    400: "your account is not entitled to it. Choose other hardware, or change your Colab plan.",
    403: Advice(
        "your account may not use Colab this way.",
        remedy("Check that Colab opens in a browser, then sign in again with {}.", "login"),
    ),
    412: Advice(
        "your account has too many runtimes, or has met a passing limit.",
        remedy("Stop one ({} lists them), or try again in a few minutes.", "status"),
    ),
    429: "your account sent too many requests. Try again in a few minutes.",
    503: "none is available right now. Try again in a few minutes, or choose other hardware.",
}


def assign_query(key: str, hardware: Hardware, version: str | None = None) -> dict[str, str]:
    """The parameters that name the machine of `key`, both to look for it and to create it."""
    try:
        notebook_hash = str(uuid.UUID(key)).replace("-", "_").ljust(44, ".")
    except ValueError:
        raise InvalidRequestError(f"The key of a machine must be a UUID, not {key!r}.") from None
    query = {
        "nbh": notebook_hash,
        "variant": variant(hardware),
        "accelerator": "NONE" if hardware.accelerator == CPU else hardware.accelerator.upper(),
    }
    query |= {"runtime_version_label": version} if version else {}
    return {**query, "shape": "hm"} if hardware.high_mem else query


def variant(hardware: Hardware) -> str:
    if hardware.accelerator == CPU:
        return "DEFAULT"
    return "TPU" if hardware.accelerator in TPUS else "GPU"


def hardware_named(accelerator: str, high_mem: bool = False) -> Hardware:
    """Colab adds accelerators without notice, so a name that we do not know is kept as it is."""
    try:
        return Hardware.parse(CPU if accelerator == "NONE" else accelerator, high_mem)
    except InvalidRequestError:
        return Hardware(accelerator, high_mem)


def machine_from(assignment: object) -> Machine | None:
    """Read an assignment. One without an address still bills, so only `endpoint` is required."""
    if not isinstance(assignment, Mapping) or not isinstance(assignment.get("endpoint"), str):
        return None
    endpoint = assignment["endpoint"]
    hardware = hardware_named(
        str(assignment.get("accelerator") or "unknown"), assignment.get("machineShape") == 1
    )
    match assignment.get("runtimeProxyInfo"):
        case {"url": str(url), "token": str(token), **rest}:
            lifetime = number(rest.get("tokenExpiresInSeconds"))
            expires_at = time.time() + (3600 if lifetime is None else lifetime)
            headers = {"X-Colab-Runtime-Proxy-Token": token}
            return Machine(endpoint, hardware, url.rstrip("/"), headers, expires_at)
    return Machine(endpoint, hardware, url="", headers={}, expires_at=0)


def refusal_in(reply: Reply, hardware: Hardware) -> AllocationRefusedError | None:
    """The refusal that a reply to an assign request holds. A 2xx can hold one too."""
    outcome, status = reply.body.get("outcome"), reply.status or 0
    if reply.ok and isinstance(outcome, int) and outcome in _BY_OUTCOME:
        code, reason = f"outcome {outcome}", _BY_OUTCOME[outcome]
    elif status in _BY_STATUS:
        code, reason = reply.summary, _BY_STATUS[status]
    else:
        return None  # An outcome that we do not know may be a grant, so it is no refusal.
    refusal = AllocationRefusedError(f"Colab refused the {hardware} runtime ({code}):", reason)
    refusal.may_pass = status in (429, 503)
    return refusal


def number(value: Any) -> float | None:
    """A finite number, which Google's JSON may also hold as a string."""
    try:
        parsed = float(value)
    except (TypeError, ValueError):
        return None
    return parsed if math.isfinite(parsed) else None
