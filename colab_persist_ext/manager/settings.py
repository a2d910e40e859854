"""The manager's settings: from code or `%config`, else the environment, else files."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs
from traitlets import Bool, Float, List, TraitError, Unicode, observe
from traitlets.config import Configurable

from colab_persist_ext.base import logs
from colab_persist_ext.base.addresses import is_private
from colab_persist_ext.base.masking import MASK
from colab_persist_ext.checkpoints.backends.bucket_address import is_bucket, usual_spelling
from colab_persist_ext.checkpoints.saving.exclusions import check_patterns
from colab_persist_ext.errors import InvalidRequestError, NewerFormatError
from colab_persist_ext.manager.arguments import check_name, check_positive, check_store
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.records import Policy
from colab_persist_ext.providers import check_provider, provider_type
from colab_persist_ext.providers.base import Provider, ProviderOptions
from colab_persist_ext.providers.hardware import Hardware
from colab_persist_ext.stores import NAMED, storage_type

_PREFIX = "COLAB_PERSIST_"
_CONFIG_VERSION = 1
LOCATING = ("provider", "home", "credentials", "colab_url", "drive_url")
"""The settings without which no runtime can be found."""
SECRET_SETTINGS = ("notify",)


def _check_accelerator(accelerator: str) -> None:
    try:
        Hardware.parse(accelerator)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"The accelerator setting is wrong. {error}") from None


def _check_version(version: str | None) -> None:
    if version and not re.fullmatch(r"[\w.-]{1,64}", version):
        raise InvalidRequestError(
            f"runtime_version {version!r} is no version. Write it as 2026.07."
        )


def _check_url(name: str, url: str) -> None:
    if not is_private(url):
        raise InvalidRequestError(f"{name} must be HTTPS or a loopback address.")


def _check_notify(address: str | None) -> None:
    """The address is a secret, so the error does not repeat it."""
    if address and not (is_private(address) and re.fullmatch("[!-~]+", address)):
        raise InvalidRequestError(
            "notify must be an HTTPS address with no spaces, such as https://ntfy.sh/A-LONG-TOPIC."
        )


_CHECKS: dict[str, Callable[[Any], object]] = {
    "provider": check_provider,
    "store": check_store,
    "accelerator": _check_accelerator,
    "project": partial(check_name, "project"),
    "exclude": check_patterns,
    "notify": _check_notify,
    "runtime_version": _check_version,
    "colab_url": partial(_check_url, "colab_url"),
    "drive_url": partial(_check_url, "drive_url"),
}


class _Location(Unicode[Any, Any]):
    """A string that may be given as a `Path`."""

    def validate(self, obj: Any, value: Any) -> Any:
        return super().validate(obj, os.fspath(value) if isinstance(value, Path) else value)


class _HiddenText(str):
    def __repr__(self) -> str:
        return MASK


class _Secret(Unicode[Any, Any]):
    """A string that neither `%config` nor a log shows."""

    def validate(self, obj: Any, value: Any) -> Any:
        logs.hidden.add([text := super().validate(obj, value)])
        return _HiddenText(text)


class _Amount(Float[Any, Any]):
    """A number above zero. `True` is refused, although Python counts it as 1."""

    info_text = "a number"

    def validate(self, obj: Any, value: Any) -> Any:
        if isinstance(value, bool):
            self.error(obj, value)
        amount = super().validate(obj, value)
        check_positive(str(self.name), amount)
        return amount


def _number(default: float | None, help: str) -> Any:
    trait = (
        _Amount(None, allow_none=True, help=help)
        if default is None
        else _Amount(default, help=help)
    )
    return trait.tag(config=True)


class Settings(Configurable):
    # A value that cannot work is set aside as a fault, so a trait always holds one that can. Each
    # call decides which faults stop it. Raising at once would not do: %config only logs the error,
    # so a mistyped "local" would go on to rent a GPU, and a manager that cannot be made cannot
    # stop a runtime.
    provider = Unicode("colab", help="colab, colab-api, or local to rehearse.").tag(config=True)
    home = _Location(
        platformdirs.user_data_dir("colab-persist-ext", appauthor=False),
        help="The folder of the ledger, the sign-in, and local runtimes and checkpoints.",
    ).tag(config=True)
    store = _Location(
        None,
        allow_none=True,
        help="drive, drive-api or s3://BUCKET/PREFIX; with the local provider, a folder too.",
    ).tag(config=True)
    drive_folder = _Location(
        None, allow_none=True, help="My Drive, as synced to this computer. It is only read."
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
    max_variables_gib: float | None = _number(None, "A limit for saved variables.")
    refer_to_hub = Bool(
        Policy.refer_to_hub, help="Save frozen weights as references to the Hugging Face Hub."
    ).tag(config=True)
    variable_seconds: float = _number(
        Policy.variable_seconds, "How long one variable may hang while it is saved or loaded."
    )
    idle_seconds: float = _number(Policy.idle_seconds, "Idle time before a runtime is released.")
    start_watcher = Bool(True, help="Follow jobs from a background process.").tag(config=True)
    notify = _Secret(
        None, allow_none=True, help="An ntfy topic, or a Slack, Discord or plain webhook."
    ).tag(config=True)
    notify_seconds: float = _number(Policy.notify_seconds, "Work this long gets a message.")
    release_seconds: float = _number(60, "How long to wait for proof of a release.")
    provision_seconds: float = _number(600, "How long to wait for a runtime.")
    consent_seconds: float = _number(600, "How long to wait for consent to mount Drive.")
    max_seconds: float | None = _number(None, "The longest that one runtime may live.")
    max_units: float | None = _number(None, "The most compute units that one runtime may spend.")
    budget_units: float | None = _number(
        None, "The most compute units to spend in a calendar month."
    )
    runtime_version = Unicode(None, allow_none=True, help="Colab's image, such as 2026.07.").tag(
        config=True
    )
    credentials = _Location(None, allow_none=True, help="A Google sign-in file.").tag(config=True)
    quota_project = Unicode(None, allow_none=True, help="For Google's APIs.").tag(config=True)
    colab_url = Unicode("https://colab.research.google.com").tag(config=True)
    drive_url = Unicode("https://www.googleapis.com").tag(config=True)

    def __init__(self, **settings: Any) -> None:
        self._chosen: set[str] = set()
        self._stored: set[str] = set()  # The settings that came from a file.
        self._origins: dict[str, str] = {}
        self._refused: dict[str, str] = {}
        self._file_faults: dict[str, str] = {}
        self._loaded = False
        self._bucket_variables: Mapping[str, str] = os.environ  # The watcher is told a client's.
        self._is_the_watchers = False
        self._folder = Path.cwd()  # A later change of directory must not change the project.
        names = self.class_trait_names(config=True)
        if unknown := min(settings.keys() - {"parent", "config", *names}, default=None):
            raise InvalidRequestError(f"Unknown setting {unknown!r}. {suggest(unknown, names)}")
        super().__init__(**{key: settings[key] for key in settings.keys() - names})
        for name in settings.keys() & names:
            setattr(self, name, settings[name])
        self._load()

    def __setattr__(self, name: str, value: Any) -> None:
        if self.has_trait(name) and self.trait_metadata(name, "config"):
            self._chosen.add(name)
            self._take(name, lambda: value)
        else:
            super().__setattr__(name, value)

    @observe("home")
    def _follow_home(self, change: Any) -> None:
        self._loaded = False

    def _faults(self) -> dict[str, str]:
        """What is wrong, by the setting's name. A mended file or variable counts at once."""
        if not self._loaded or self._file_faults or self._refused.keys() - self._chosen:
            self._load()
        faults = self._file_faults | self._refused
        if not self._has_suitable_store:
            spelled = {"folder": "a folder", "bucket": "s3://BUCKET/PREFIX"}
            choices = " or ".join(spelled.get(kind, kind) for kind in self._provider_type.stores)
            text = f"The {self.provider} provider has no store {self.store!r}. Choose {choices}."
            faults.setdefault("store", text)
        return faults

    def _require(self, *names: str) -> None:
        """Raise if one of these settings is wrong. With no names, if any is."""
        faults = self._faults()
        for name in names or (*LOCATING, *sorted(faults)):
            if name in faults:
                raise InvalidRequestError(faults[name])

    def _is_set(self, name: str) -> bool:
        return name in self._chosen | self._stored or bool(os.environ.get(variable_of(name)))

    def _project(self, project: str | None) -> str:
        if project is None:
            self._require("project")
        return check_name("project", self.project if project is None else project)

    @property
    def _has_suitable_store(self) -> bool:
        return not self.store or storage_type(self.store).kind in self._provider_type.stores

    @property
    def _provider_type(self) -> type[Provider]:
        return provider_type(self.provider)

    @property
    def _provider_options(self) -> ProviderOptions:
        credentials = Path(self.credentials).expanduser() if self.credentials else None
        return ProviderOptions(
            self.home_path, credentials, self.colab_url, self.quota_project, self.runtime_version
        )

    @property
    def home_path(self) -> Path:
        """`home`, as a full path."""
        return Path(self.home).expanduser().absolute()

    @property
    def _store(self) -> str:
        store = self.store if self._has_suitable_store else None
        default = self._provider_type.stores[0]
        return location_of(
            store or (default if default in NAMED else str(self.home_path / "store"))
        )

    @property
    def _policy(self) -> Policy:
        names = [field.name for field in fields(Policy) if self.has_trait(field.name)]
        return wire.decode(Policy, {name: getattr(self, name) for name in names})

    def _for_the_watcher(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings that another process cannot read from a file: the plain, and the secret."""
        given = {
            name: getattr(self, name)
            for name in self.trait_names(config=True)
            if name in LOCATING or name in self._chosen or os.environ.get(variable_of(name))
        }
        for name in ("home", "credentials", "drive_folder"):
            if given.get(name):
                given[name] = str(Path(given[name]).expanduser().absolute())
        secret = {name: given.pop(name) or "" for name in given.keys() & SECRET_SETTINGS}
        return given | {"store": self._store}, secret

    def _load(self) -> None:
        names = set(self.trait_names(config=True)) - {"home"}
        self._fill("home", {})
        stored, self._file_faults = read_config(self.home_path / "config.json", names)
        self._origins = {name: f"{name} in {self.home_path / 'config.json'}" for name in names}
        if pyproject := nearest_pyproject(self._folder):
            try:
                if (project := read_project_name(pyproject)) is not None:
                    stored["project"], self._origins["project"] = project, f"project in {pyproject}"
            except InvalidRequestError as error:
                self._file_faults["project"] = str(error)
        self._stored = set(stored)
        for name in names:
            self._fill(name, stored)
        self._loaded = True

    def _fill(self, name: str, stored: dict[str, Any]) -> None:
        if name in self._chosen:
            return
        trait, variable = self.traits()[name], variable_of(name)
        if text := os.environ.get(variable):
            parse = json.loads if isinstance(trait, List) else trait.from_string
            self._take(name, lambda: parse(text), variable)
        else:
            self._take(name, lambda: stored.get(name, trait.default()), self._origins.get(name))

    def _take(self, name: str, read: Callable[[], Any], origin: str | None = None) -> None:
        """Set a trait, or else keep its value and note why."""
        trait: Any = self.traits()[name]
        try:
            if (value := read()) is not None or not trait.allow_none:
                value = trait.validate(self, value)
            if name in _CHECKS:
                _CHECKS[name](value)
        except InvalidRequestError as error:
            self._refused[name] = f"{error} See {origin}." if origin else str(error)
        except (TraitError, ValueError):
            kind = 'a list in JSON, such as ["*.bin"]' if isinstance(trait, List) else trait.info()
            self._refused[name] = f"{origin or name} must be {kind}. Correct it."
        else:
            self._refused.pop(name, None)
            self.set_trait(name, value)


def location_of(store: str) -> str:
    """The one spelling by which a store is known: its name, its address, or its full path."""
    if is_bucket(store):
        return usual_spelling(store)
    return store if store in NAMED else str(Path(store).expanduser().absolute())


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


def nearest_pyproject(folder: Path) -> Path | None:
    paths = (above / "pyproject.toml" for above in (folder, *folder.parents))
    return next(filter(os.path.isfile, paths), None)


def read_project_name(pyproject: Path) -> object:
    """A file that does not mention us is not ours to judge."""
    try:
        if b"colab-persist]" not in (data := pyproject.read_bytes()).replace(b"\0", b""):
            return None
        table = dict(
            tomllib.loads(data.decode("utf-8-sig")).get("tool", {}).get("colab-persist", {})
        )
    except (OSError, ValueError, TypeError) as error:
        raise InvalidRequestError(f"Cannot read {pyproject} as UTF-8 TOML: {error}.") from None
    if unknown := table.keys() - {"project"}:
        raise InvalidRequestError(
            f"[tool.colab-persist] in {pyproject} takes only project. Remove {min(unknown)!r}."
        )
    return table.get("project")
