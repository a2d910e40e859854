"""The manager's settings: from code or `%config`, else the environment, else `config.json`."""

import json
import math
import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import platformdirs
from traitlets import Bool, Float, List, TraitError, Unicode, observe
from traitlets.config import Configurable

from colab_persist_ext.checkpoints import Exclusions
from colab_persist_ext.errors import InvalidRequestError, NewerFormatError
from colab_persist_ext.jupyter.server import is_loopback
from colab_persist_ext.providers.hardware import Hardware
from colab_persist_ext.vm import wire
from colab_persist_ext.vm.records import Policy

_CONFIG_VERSION = 1
_PROVIDERS = ("colab", "local")
_DRIVE_STORES = ("drive", "drive-api")
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def check_name(what: str, name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"{name!r} is not a {what} name. Use 1 to 64 letters, digits, _ and -."
        )
    return name


def check_positive(what: str, value: float | None) -> None:
    if value is not None and not (0 < value < math.inf):
        raise InvalidRequestError(f"{what} must be a number above zero, not {value:g}.")


class _Location(Unicode[Any, Any]):
    """A string that may be given as a `Path`."""

    def validate(self, obj: Any, value: Any) -> Any:
        return super().validate(obj, os.fspath(value) if isinstance(value, Path) else value)


def _number(default: float | None, help: str) -> Any:
    trait = (
        Float(None, allow_none=True, help=help) if default is None else Float(default, help=help)
    )
    return trait.tag(config=True)


class Settings(Configurable):
    # Values are checked when they are used. %config only logs an error and keeps the old value,
    # so a mistyped "local" would otherwise go on to rent a GPU.
    provider = Unicode("colab", help="colab, or local to rehearse for free.").tag(config=True)
    home = _Location(
        platformdirs.user_data_dir("colab-persist-ext", appauthor=False),
        help="The folder of the ledger, the sign-in, and local runtimes and checkpoints.",
    ).tag(config=True)
    store = _Location(
        None, allow_none=True, help="drive or drive-api; with the local provider, a folder."
    ).tag(config=True)
    accelerator = Unicode("L4", help="The hardware to start when none is named.").tag(config=True)
    project = Unicode("default", help="The project to use when none is named.").tag(config=True)
    checkpoint_seconds: float = _number(Policy.checkpoint_seconds, "Time between timed saves.")
    checkpoint_gib_per_hour: float = _number(
        Policy.checkpoint_gib_per_hour, "Timed saves slow down to write no more than this."
    )
    max_workspace_gib: float = _number(Policy.max_workspace_gib, "No larger workspace is saved.")
    exclude = List(Unicode(), help="More .gitignore patterns to leave out.").tag(config=True)
    save_variables = Bool(Policy.save_variables, help="Checkpoint variables too.").tag(config=True)
    max_variables_gib: float = _number(Policy.max_variables_gib, "The limit for saved variables.")
    idle_seconds: float = _number(Policy.idle_seconds, "Idle time before a runtime is released.")
    release_seconds: float = _number(60, "How long to wait for proof of a release.")
    provision_seconds: float = _number(600, "How long to wait for a runtime.")
    consent_seconds: float = _number(600, "How long to wait for consent to mount Drive.")
    max_seconds: float | None = _number(None, "The longest that one runtime may live.")
    max_units: float | None = _number(None, "The most compute units that one runtime may spend.")
    credentials = _Location(None, allow_none=True, help="A Google sign-in file.").tag(config=True)
    quota_project = Unicode(None, allow_none=True, help="For drive-api.").tag(config=True)
    colab_url = Unicode("https://colab.research.google.com").tag(config=True)
    drive_url = Unicode("https://www.googleapis.com").tag(config=True)

    def __init__(self, **settings: Any) -> None:
        self._chosen: set[str] = set()
        self._loaded = False
        unknown = settings.keys() - {"parent", "config", *self.class_trait_names(config=True)}
        if unknown:
            raise self._unknown(min(unknown), "")
        try:
            super().__init__(**settings)
        except TraitError as error:
            raise InvalidRequestError(str(error)) from None
        self._load()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self.has_trait(name):
            self._chosen.add(name)

    @observe("home")
    def _follow_home(self, change: Any) -> None:
        self._loaded = False

    def _check(self) -> None:
        """Raise for any setting that cannot work."""
        if not self._loaded:
            self._load()
        if self.provider not in _PROVIDERS:
            raise InvalidRequestError(f"Unknown provider {self.provider!r}. Choose colab or local.")
        if self.store and (self.store in _DRIVE_STORES) != (self.provider == "colab"):
            choices = "drive or drive-api" if self.provider == "colab" else "a folder"
            raise InvalidRequestError(
                f"The {self.provider} provider has no store {self.store!r}. Choose {choices}."
            )
        try:
            Hardware.parse(self.accelerator)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"The accelerator setting is wrong. {error}") from None
        check_name("project", self.project)
        if self.exclude:
            Exclusions(self._home, self.exclude)
        for name, trait in self.traits(config=True).items():
            if isinstance(trait, Float):
                check_positive(name, getattr(self, name))
        for name in ("colab_url", "drive_url"):
            url = getattr(self, name)
            if not (url.startswith("https://") or (url.startswith("http://") and is_loopback(url))):
                raise InvalidRequestError(f"{name} must be HTTPS or a loopback address.")

    @property
    def _home(self) -> Path:
        return Path(self.home).expanduser().absolute()

    @property
    def _store(self) -> str:
        """`drive`, `drive-api`, or the full path of a folder."""
        if self.provider == "colab":
            return str(self.store or "drive")
        return str(Path(self.store or self._home / "store").expanduser().absolute())

    @property
    def _policy(self) -> Policy:
        names = [field.name for field in fields(Policy) if self.has_trait(field.name)]
        return wire.decode(Policy, {name: getattr(self, name) for name in names})

    def _load(self) -> None:
        traits = self.traits(config=True)
        self._fill("home", {})
        stored = _read_config(self._home / "config.json")
        if unknown := stored.keys() - (traits.keys() - {"home"}):
            raise self._unknown(min(unknown), f" in {self._home / 'config.json'}")
        for name in traits.keys() - {"home"}:
            self._fill(name, stored)
        self._loaded = True

    def _fill(self, name: str, stored: dict[str, Any]) -> None:
        if name in self._chosen:
            return
        trait, variable = self.traits()[name], f"COLAB_PERSIST_{name.upper()}"
        text = os.environ.get(variable)
        try:
            value = stored.get(name, trait.default())
            if text:
                value = json.loads(text) if isinstance(trait, List) else trait.from_string(text)
            self.set_trait(name, value)
        except (TraitError, ValueError):
            origin = variable if text else f"{name} in {self._home / 'config.json'}"
            kind = 'a list in JSON, such as ["*.bin"]' if isinstance(trait, List) else trait.info()
            raise InvalidRequestError(f"{origin} must be {kind}. Correct it.") from None
        finally:
            self._chosen.discard(name)

    def _unknown(self, name: str, where: str) -> InvalidRequestError:
        names = set(self.class_trait_names(config=True)) - ({"home"} if where else set())
        return InvalidRequestError(
            f"Unknown setting {name!r}{where}. Choose from {', '.join(sorted(names))}."
        )


def _read_config(path: Path) -> dict[str, Any]:
    def without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if twins := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{twins[0]!r} is set twice")
        return dict(pairs)

    try:
        # From bytes, json detects a byte-order mark and UTF-16, as Windows tools write them.
        stored = json.loads(path.read_bytes(), object_pairs_hook=without_twins)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"Cannot read {path}: {error}. Correct or remove it.") from None
    if not isinstance(stored, dict):
        raise InvalidRequestError(f'{path} must hold an object, such as {{"accelerator": "T4"}}.')
    if stored.pop("version", _CONFIG_VERSION) != _CONFIG_VERSION:
        raise NewerFormatError(f"{path} is from a newer release. Upgrade colab-persist-ext.")
    return stored
