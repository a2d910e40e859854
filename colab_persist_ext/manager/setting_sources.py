"""Reads what the environment and `config.json` say about settings, without judging the values."""

import json
import os
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from colab_persist_ext.errors import InvalidRequestError, NewerFormatError

_PREFIX = "COLAB_PERSIST_"
_CONFIG_VERSION = 1


def variable_of(name: str) -> str:
    return _PREFIX + name.upper()


def stray_variables(names: Collection[str]) -> list[str]:
    """A warning for each environment variable that looks like a setting, and is none."""
    return [
        f"{variable} is not a setting, and has no effect. "
        + suggest(variable[len(_PREFIX) :], names, _PREFIX)
        for variable in sorted(os.environ.keys() - set(map(variable_of, names)))
        if variable.upper().startswith(_PREFIX)
    ]


def suggest(name: str, names: Collection[str], prefix: str = "") -> str:
    def spell(known: str) -> str:
        return prefix + known.upper() if prefix else known

    if near := get_close_matches(name.lower(), names, 1):
        return f"Did you mean {spell(near[0])}?"
    return f"Choose from {', '.join(map(spell, sorted(names)))}."


def read_config(path: Path, names: Collection[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values in the file, and what is wrong with its other entries, by name."""
    faults: dict[str, str] = {}

    def noting_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        for key in keys:
            if keys.count(key) > 1:
                faults[key] = f"{key!r} is set twice in {path}. Remove one."
        return dict(pairs)

    try:
        # From bytes, json detects a byte-order mark and UTF-16, as Windows tools write them.
        stored = json.loads(path.read_bytes(), object_pairs_hook=noting_twins)
    except FileNotFoundError:
        return {}, {}
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"Cannot read {path}: {error}. Correct or remove it.") from None
    if not isinstance(stored, dict):
        raise InvalidRequestError(f'{path} must hold an object, such as {{"accelerator": "T4"}}.')
    version = stored.pop("version", _CONFIG_VERSION)
    if type(version) not in (int, float) or not version >= _CONFIG_VERSION:
        faults["version"] = (
            f'"version" in {path} is {json.dumps(version)}. Write the number {_CONFIG_VERSION}, '
            "without quotes."
        )
    elif version > _CONFIG_VERSION:
        raise NewerFormatError(f"{path} is from a newer release. Upgrade colab-persist-ext.")
    for name in stored.keys() - names:
        faults[name] = f"Unknown setting {name!r} in {path}. {suggest(name, names)}"
    return {name: value for name, value in stored.items() if name not in faults}, faults
