"""A runtime's way to the user's store and account: consent and the mount, a token, or keys."""

import math
import threading
import time
from collections.abc import Callable
from functools import partial

from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.base.locks import Lock, Rank
from colab_persist_ext.base.logs import logged
from colab_persist_ext.checkpoints.backends.bucket_address import BucketKeys
from colab_persist_ext.errors import (
    ColabPersistError,
    ConsentError,
    InvalidRequestError,
    ProviderError,
    StoreError,
)
from colab_persist_ext.events import ConsentNeeded, Listener, Progress, StageEnded, ignore
from colab_persist_ext.jupyter.channel import KernelChannel
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.manager.connection.access import Locator
from colab_persist_ext.manager.connection.control import Control
from colab_persist_ext.manager.connection.stores import Stores
from colab_persist_ext.manager.ledger.rows import Allocation
from colab_persist_ext.manager.ledger.states import State
from colab_persist_ext.manager.settings import Settings
from colab_persist_ext.protocol import calls
from colab_persist_ext.protocol.records import FOR_ACCOUNT, FOR_DRIVE, NEEDS_COLABS_PAGE, DriveToken

_CONSENT_POLL_SECONDS = 3
# A mount whose client dies blocks the control kernel for this long, so the first is the shortest.
_MOUNT_SECONDS: tuple[int, ...] = (30, 120, 120)
_REMOUNT_SECONDS = 300  # Between tries in the background, once a mount has failed.
_RENEW_RETRY_SECONDS = 30


class DriveLink:
    def __init__(
        self,
        settings: Settings,
        machines: Locator,
        stores: Stores,
        allocation: Allocation,
        control: Control,
    ) -> None:
        self._settings, self._machines = settings, machines
        self._allocation = allocation
        self._control = control
        self._stores = stores
        self._mounting = Lock(Rank.MOUNT, purpose="Drive to be mounted")  # Owns the next.
        self._is_mounting = False
        # Two requests at once would get different links.
        self._authorizing = Lock(Rank.CONSENT, purpose="Colab's answer about Drive")
        self._authorized = self._is_flushed = False
        self._mount_failed_at: float | None = None
        self._renewal: threading.Timer | None = None
        self._sent_keys: BucketKeys | None = None
        # A new runtime gets its first keys from `open`, which fails the start if they do not work.
        self._may_offer_keys_at = math.inf if allocation.state == State.GRANTED else 0
        self._closed = False

    def offer_keys(self) -> None:
        """Pass on our keys, in case the runtime's have been revoked or have lapsed."""
        if self._allocation.storage.needs_keys and time.monotonic() >= self._may_offer_keys_at:
            with logged(StoreError, InvalidRequestError):  # It goes on with those that it has.
                if self._stores.bucket_keys(self._allocation.store or "") != self._sent_keys:
                    self._send_keys(ignore)

    def authorize_early(self) -> None:
        """Ask while the runtime boots. If that is enough, `open` need not ask again."""
        if self._allocation.storage.needs_mount:
            with self._authorizing, logged(ColabPersistError):
                self._authorized = self._ask_provider() is None

    def note_flush(self) -> None:
        self._is_flushed = self._allocation.storage.needs_mount

    def reopen_after_flush(self, listener: Listener) -> None:
        """Mount Drive if our last flush unmounted it, or the runtime would refuse the work."""
        if self._is_flushed:
            with logged(StoreError):  # The runtime then lets work go on, and warns.
                self.open(listener)
            listener(StageEnded("provision"))

    def open(self, listener: Listener, wait_for_consent: bool = True) -> None:
        """Mount Drive, or send a token or keys. Without `wait_for_consent`, it tries briefly."""
        self._is_flushed, tries = False, _MOUNT_SECONDS
        if not wait_for_consent and self._mount_failed_at is not None:
            if time.monotonic() < self._mount_failed_at + _REMOUNT_SECONDS:
                raise StoreError("Drive did not mount a moment ago.")
            tries = _MOUNT_SECONDS[:1]
        if self._allocation.storage.needs_token:
            self._send_token()
        elif self._allocation.storage.needs_keys:
            self._send_keys(listener)
        elif self._allocation.storage.needs_mount:
            with self._authorizing:
                authorized, self._authorized = self._authorized, False
            if not authorized:
                self._await_consent(self._authorize, "Drive", listener, wait_for_consent)
            self._mount(listener, tries)

    def authorize_account(self, listener: Listener) -> None:
        """Get the consent that `auth.authenticate_user` needs on the runtime."""
        assert self._allocation.endpoint is not None
        ask = partial(self._machines.provider.authorize_account, self._allocation.endpoint)
        self._await_consent(ask, "the Google account", listener, wait=True)
        listener(StageEnded("provision"))

    def answer(self, channel: KernelChannel, request: Message, watcher: Listener | None) -> None:
        """Reply to a `colab_request`, on which a kernel would otherwise wait for ever."""
        reply = {"type": "colab_reply", "colab_msg_id": request.metadata["colab_msg_id"]}
        asked = request.content.get("request")
        kind = asked.get("authType") if isinstance(asked, dict) else None
        try:
            if kind == FOR_ACCOUNT and watcher:
                self.authorize_account(watcher)
            elif kind != FOR_DRIVE:
                reply["error"] = NEEDS_COLABS_PAGE
            elif not self._is_mounting and self._authorize():
                reply["error"] = (
                    "This runtime has no consent for Drive yet. Mount it from a client."
                )
        except ColabPersistError as error:
            reply["error"] = str(error)
        with logged(ColabPersistError):
            while not channel.send(Message("input_reply", {"value": reply}, channel="stdin")):
                channel.connect()

    def close(self) -> None:
        self._closed = True
        if self._renewal:
            self._renewal.cancel()

    def _authorize(self) -> str | None:
        with self._authorizing:
            return self._ask_provider()

    def _ask_provider(self) -> str | None:
        assert self._allocation.endpoint is not None
        return self._machines.provider.authorize_drive(self._allocation.endpoint)

    def _await_consent(
        self, ask: Callable[[], str | None], resource: str, listener: Listener, wait: bool
    ) -> None:
        patience = self._settings.consent_seconds if wait else 0
        shown = None
        # Whoever sits at the computer clicks at once, and needs no message on their phone.
        notify_at = time.monotonic() + min(self._settings.notify_seconds / 5, patience / 2)
        for _ in Backoff(0.25, _CONSENT_POLL_SECONDS, patience).attempts(self._control.pause):
            try:
                if (link := ask()) is None:
                    return
            except ProviderError:
                if self._machines.locate(self._allocation) is None:
                    self._control.report()  # Raises the loss in its usual words.
                if shown is None:
                    raise
                link = shown
            if time.monotonic() >= notify_at:
                self._machines.notifier.ask_for_click(self._allocation, resource)
            if wait and link != shown:
                listener(ConsentNeeded(shown := link, resource))
        raise ConsentError(
            f"Nobody allowed the runtime to use {resource} within {patience:g} s. Try again, and "
            "open the link that appears."
        )

    def _mount(self, listener: Listener, tries: tuple[int, ...]) -> None:
        with self._mounting:
            self._is_mounting = True
            try:
                for seconds in tries:  # A first mount often fails, and the next one works.
                    listener(Progress("provision", "Mounting Drive"))
                    try:
                        self._control.call(calls.Mount(seconds))
                        self._mount_failed_at = None
                        return
                    except StoreError as error:
                        failure = error
                self._mount_failed_at = time.monotonic()
                raise StoreError(failure, "Try again in a minute.")
            finally:
                self._is_mounting = False

    def _send_keys(self, listener: Listener) -> None:
        keys = self._stores.bucket_keys(self._allocation.store or "")
        self._may_offer_keys_at = time.monotonic() + _RENEW_RETRY_SECONDS
        self._control.call(calls.SetBucketKeys(keys), listener)
        self._sent_keys, self._may_offer_keys_at = keys, 0

    def _send_token(self) -> None:
        pause: float = _RENEW_RETRY_SECONDS
        try:
            access = self._stores.drive_access()
            lifetime = access.expires_at - time.time()
            token = DriveToken(access.url, access.token, access.quota_project)
            self._control.call(calls.SetDriveAccess(token, lifetime))
            pause = lifetime / 3
        finally:
            if self._renewal:
                self._renewal.cancel()
            if not self._closed:
                self._renewal = threading.Timer(pause, self._renew)
                self._renewal.daemon = True
                self._renewal.start()

    def _renew(self) -> None:
        with logged(ColabPersistError):  # If the token lapses, the runtime says so.
            if self._machines.is_live(self._allocation):
                self._send_token()
