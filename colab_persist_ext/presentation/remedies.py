"""Spells the call in a remedy as a magic, a command or an MCP tool."""

import json
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass, replace
from typing import Any, NamedTuple, TypeVar, cast

from colab_persist_ext.advice import Advice, Remedy
from colab_persist_ext.providers.hardware import Hardware


class _Names(NamedTuple):
    """One manager method's name in each front end, or `None` where it has none.

    `{}` marks where the arguments go, if not at the end.
    """

    magic: str | None
    command: str | None
    tool: str | None


_CALLS = {
    "": _Names("", "", ""),
    "cancel": _Names("%colab_job {} --cancel", "job {} --cancel", "colab_compute_cancel"),
    "checkpoints": _Names("%colab_checkpoints", "checkpoints", "list_checkpoints"),
    "detach_cell": _Names("--detach", None, "run_script"),
    "doctor": _Names(None, "doctor", None),
    "files": _Names("%colab_ls", "ls", "list_files"),
    "get": _Names("%colab_get", "get", "download_files"),
    "job": _Names("%colab_job", "job", "colab_compute_job"),
    "jobs": _Names("%colab_job", "job", "runtime_status"),
    "login": _Names("%colab_login", "login", None),
    "mount": _Names(None, "mount", "start_runtime"),
    "put": _Names("%colab_put", "put", "upload_files"),
    "projects": _Names("%colab_projects", "projects", "list_projects"),
    "remove_project": _Names(None, "projects remove", None),
    "spending": _Names("%colab_usage", "usage", "colab_compute_usage"),
    "restart": _Names("%colab_restart", "restart", "restart_kernel"),
    "restore": _Names("%colab_restore", "restore", "restore_workspace"),
    "resume": _Names("%colab_resume", "resume", None),
    "save": _Names("%colab_save", "save", "save_workspaces"),
    "save_settings": _Names(None, "init", None),
    "start": _Names("%colab_start", "start", "start_runtime"),
    "status": _Names("%colab_status", "status", "runtime_status"),
    "stop": _Names("%colab_stop", "stop", "safe_stop"),
    "switch": _Names("%colab_switch", "stop and then start", "safe_stop and then start_runtime"),
    "upload_dataset": _Names(None, "dataset-upload", None),
    "use": _Names("%colab_use", "", ""),
    "write_manifest": _Names(None, "dataset-manifest", None),
}
T = TypeVar("T")
_DEFAULTS = {"hardware", "project", "retries", "runtime", "secrets", "source"}
_SETTING = "SessionManager"
_POSITIONAL = ("id", "name", "snapshot")
_FLAGS = {
    "project": "-p",
    "runtime": "-r",
    "inputs": "-i",
    "outputs": "-o",
    "secrets": "--secret",
    "parameters": "--param",
}
_TOOL_ARGUMENTS = {"id": "job_id", "source": "source_directory", "timeout": "timeout_seconds"}
_NOT_FOR_AGENTS = {"client_file", "discard", "replace", "secrets", "store", "to"}


def for_notebook(text: object, is_automatic: bool = False) -> str:
    """Under %colab_auto a cell has no line for flags, so a remedy puts them on %colab_use."""

    def as_default(step: Remedy) -> str:
        is_one = not step.call and step.arguments.keys() <= _DEFAULTS
        return _as_magic(replace(step, call="use") if is_one else step)

    return Advice(text, spell=as_default if is_automatic else _as_magic)


def for_terminal(text: object) -> str:
    return Advice(text, spell=_as_command)


def for_agents(text: object) -> str:
    return Advice(text, spell=_as_tool)


def worded(result: T, word: Callable[[str], str]) -> T:
    """A copy of a result, with `word` applied to every message in it."""
    value: Any = result
    if isinstance(value, Advice):
        value = str.__str__(word(value))
    elif is_dataclass(value) and not isinstance(value, type):
        value = replace(value, **worded(vars(value), word))
    elif isinstance(value, dict):
        value = {key: worded(item, word) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        value = type(value)(worded(item, word) for item in value)
    return cast(T, value)


def _as_magic(step: Remedy) -> str:
    if step.call == _SETTING:
        return " ".join(f"%config {_SETTING}.{k} = {v!r}" for k, v in step.arguments.items())
    magic = _CALLS[step.call].magic
    if magic is None or "store" in step.arguments:
        return _as_command(step)
    return _with_flags(magic, step)


def _as_command(step: Remedy) -> str:
    if step.call == _SETTING:
        return " ".join(f"COLAB_PERSIST_{k.upper()}={v}" for k, v in step.arguments.items())
    command = _CALLS[step.call].command
    if command is None:
        return f"the notebook's {_as_magic(step)}"
    return _with_flags(command and f"colab-persist {command}", step)


def _as_tool(step: Remedy) -> str:
    tool = None if step.call == _SETTING else _CALLS[step.call].tool
    if tool is None or step.arguments.keys() & _NOT_FOR_AGENTS:
        return f"`{_as_command(step)}` (by the person, in a terminal)"
    arguments = ", ".join(
        name if value is None else f"{name}={json.dumps(value)}"
        for name, value in _tool_arguments(step)
    )
    return f"{tool}({arguments})" if tool and arguments else tool or arguments


def _with_flags(name: str, step: Remedy) -> str:
    flags = " ".join(_flags(step))
    return (name.replace("{}", flags) if "{}" in name else f"{name} {flags}").strip()


def _flags(step: Remedy) -> Iterator[str]:
    for name, value in step.arguments.items():
        if name == "hardware":
            yield _as_hardware(value).flags
        elif name == "overwrite":
            yield "--force"
        else:
            if name not in _POSITIONAL:
                yield _FLAGS.get(name, f"--{name.replace('_', '-')}")
            if value not in (None, True):
                yield str(value)


def _tool_arguments(step: Remedy) -> Iterator[tuple[str, object]]:
    for name, value in step.arguments.items():
        if name == "hardware":
            value = _as_hardware(value)
            yield "gpu", value.name
            yield from [("high_mem", True)] * value.high_mem
        elif name == "wait":
            yield "wait_for_stock_seconds", 600
        elif name == "follow":
            yield "wait_seconds", 45
        else:
            yield _TOOL_ARGUMENTS.get(name, name), True if name == "overwrite" else value


def _as_hardware(value: Hardware | dict[str, Any]) -> Hardware:
    if isinstance(value, dict):  # A remedy that was read back from the ledger's JSON.
        return Hardware(value["accelerator"], value.get("high_mem", False))
    return value
