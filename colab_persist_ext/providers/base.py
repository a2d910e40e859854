"""The seam between the manager and whoever rents out machines."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Self

from colab_persist_ext.providers.hardware import Hardware


@dataclass(frozen=True)
class Machine:
    """A machine that exists, and how to reach its Jupyter server.

    The server's root holds a folder `content`, which is where its kernels start.
    """

    endpoint: str
    hardware: Hardware
    url: str
    headers: Mapping[str, str] = field(repr=False)
    expires_at: float | None = None  # When `headers` stop working, on the clock of time.time().


@dataclass(frozen=True)
class Usage:
    """The account's compute units. `None` means unknown, never zero."""

    balance: float | None = None
    hourly_rate: float | None = None


@dataclass(frozen=True)
class SignIn:
    """`found`: credentials exist. `verified`: the provider has just accepted them."""

    found: bool
    verified: bool
    source: str | None
    detail: str


def as_tried(sign_in: SignIn, failure: Exception | None) -> SignIn:
    """`sign_in`, updated with the outcome of a call that used its credentials."""
    if not sign_in.found:
        return sign_in
    return replace(sign_in, verified=not failure, detail=str(failure or "Google accepted it."))


@dataclass(frozen=True)
class ProviderOptions:
    """The settings that a provider is made from."""

    home: Path
    credentials: Path | None
    colab_url: str
    quota_project: str | None = None
    runtime_version: str | None = None


class Provider(ABC):
    """Rents out machines. It is thread-safe, and each call has a timeout and raises our errors.

    The class attributes say what a provider can do. Other code asks those, and never its name.
    """

    stores: ClassVar[tuple[str, ...]] = ("drive", "drive-api", "bucket")  # The default first.
    bills = True  # Whether its runtimes cost units, and so need a sign-in.
    reports_units = True  # Whether `usage` can give a rate.
    caveats: ClassVar[str] = ""  # A warning that is shown before a runtime is rented.
    runs_here = False  # Whether runtimes use this computer and its Python, whatever is asked for.

    @classmethod
    @abstractmethod
    def create(cls, options: ProviderOptions) -> Self: ...

    @abstractmethod
    def check(self, hardware: Hardware) -> None:
        """Raise if it is already known that `allocate` would fail. Spends nothing."""

    @abstractmethod
    def allocate(self, key: str, hardware: Hardware, timeout: float) -> Machine:
        """Return the machine of `key`, a UUID, and create it if there is none.

        `AllocationRefusedError` and `SignInError` mean that no machine was or will be made.
        After any other error, one may still appear under `key`.
        """

    @abstractmethod
    def find(self, key: str, hardware: Hardware) -> Machine | None:
        """Return the machine of `key`, without creating one."""

    @abstractmethod
    def machines(self) -> list[Machine]:
        """List all the account's machines, with fresh headers. A failure is never an empty list."""

    @abstractmethod
    def release(self, endpoint: str) -> None:
        """Ask for a machine to go. Only `machines` can tell whether it went."""

    def keep_alive(self, endpoint: str) -> bool:
        """Tell the provider that a machine is in use. False if that failed or is not possible."""
        return False

    def authorize_drive(self, endpoint: str) -> str | None:
        """Try once to give a machine access to Drive.

        Returns `None` on success, else the link at which a person can consent.
        """
        return None

    def authorize_account(self, endpoint: str) -> str | None:
        """Like `authorize_drive`, for access to the person's whole Google account."""
        return None

    def owner(self) -> str | None:
        """An opaque id of the account that is signed in, or `None` if it is not known."""
        return None

    def usage(self) -> Usage:
        """Report the balance and the rate at which all machines spend it."""
        return Usage()

    def is_paid(self) -> bool | None:
        """Whether the account has paid for its use. `None` if unknown."""
        balance = self.usage().balance
        return None if balance is None else balance > 0

    @abstractmethod
    def sign_in(self, verify: bool = True) -> SignIn:
        """Look for credentials, and with `verify`, ask whether they are accepted. Never raises."""
