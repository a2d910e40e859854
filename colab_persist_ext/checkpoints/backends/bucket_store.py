"""The `Store` protocol over S3's API, with obstore as the client."""

import io
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, BinaryIO, TypeVar
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import S3Store

from colab_persist_ext.base import logs, waits
from colab_persist_ext.base.addresses import is_loopback
from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.checkpoints.backends.bucket_address import BucketKeys, split_location
from colab_persist_ext.checkpoints.backends.store import MissingObjectError, StoreAwayError
from colab_persist_ext.errors import StoreError

T = TypeVar("T")

_PATIENT = Backoff(0.25, 15, seconds=120)
_BRIEF = Backoff(0.25, 2, seconds=5)
_QUIET_SECONDS = 60  # How long a server may say nothing.
_UPLOAD_SECONDS = 600  # The same while a large body goes up, as that counts as silence.
_LARGE_BYTES = 1 << 20
# Packs stay below this. An upload in parts that a reclaim cuts off would take room unseen.
_SINGLE_UPLOAD_BYTES = 96 << 20
_PART_BYTES = 32 << 20

# obstore has a reply's status and S3's error code only in the text of its exceptions.
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,64})</Code>")
_FULL = re.compile(r"Quota|StorageFull|InsufficientStorage")
_WRONG_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed", "InvalidRegion")
_WRONG_KEY = ("ExpiredToken", "InvalidToken", "InvalidTokenId")
# A body that was damaged or cut short on the way, or an upload whose end went unanswered.
_PASSING = (
    "XAmzContentSHA256Mismatch",
    "IncompleteBody",
    "RequestTimeout",
    "OperationAborted",
    "NoSuchUpload",
)


class _PastTheEndError(StoreError):
    """A range begins after an object's last byte."""


class BucketStore:
    """Each object is one under the prefix of `location`, which is `s3://bucket/prefix`.

    `keys` is asked before each request, so that new ones count at once.
    """

    def __init__(
        self, location: str, keys: Callable[[], BucketKeys], backoff: Backoff | None = None
    ) -> None:
        self.location = location
        self._keys, self._backoff = keys, backoff or _PATIENT

    def check(self) -> None:
        """Prove that the keys may list, write, read and delete. It soon stops trying."""
        brief = BucketStore(self.location, self._keys, _BRIEF)
        key = f".check-{os.urandom(8).hex()}"
        brief.list(key)
        brief.write(key, io.BytesIO(b"Safe to delete.\n"))
        brief.delete(key)

    def list(self, folder: str) -> dict[str, int]:
        found = self._ask("list", lambda: self._client.list(folder).collect())
        return {entry["path"]: entry["size"] for entry in found}

    def folders(self) -> set[str]:
        return set(self._ask("list", lambda: self._client.list_with_delimiter())["common_prefixes"])

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        def get() -> bytes:
            options: Any = {"range": {"offset": offset}} if offset else {}
            if length is not None:
                options = {"range": (offset, offset + max(length, 1))}
            return bytes(self._client.get(key, options=options).bytes())[:length]

        with logs.logged(_PastTheEndError):
            return self._ask("read from", get, key)
        return b""

    def write(self, key: str, source: BinaryIO) -> None:
        """The request is signed with the SHA-256 of its body, and the stored size is read back.

        After a lost reply the same bytes are sent again, without asking whether they arrived. The
        first request may still take effect after such a question, and then changes nothing.
        """
        size = source.seek(0, os.SEEK_END)
        quiet_seconds = _UPLOAD_SECONDS if size > _LARGE_BYTES else _QUIET_SECONDS

        def put() -> None:
            client = _connect(self.location, self._keys(), quiet_seconds)
            source.seek(0)
            if size > _SINGLE_UPLOAD_BYTES:
                client.put(key, source, chunk_size=_PART_BYTES, max_concurrency=3)
            else:
                client.put(key, source.read(), use_multipart=False)
            with suppress(FileNotFoundError):
                if self._client.head(key)["size"] == size:
                    return
            raise StoreAwayError(f"{self.location} took {key}, but does not have it. Try again.")

        self._ask("write to", put)

    def delete(self, key: str) -> None:
        with suppress(MissingObjectError):
            self._ask("delete from", lambda: self._client.delete(key), key)

    def free_space(self) -> None:
        return None

    @property
    def _client(self) -> S3Store:
        return _connect(self.location, self._keys(), _QUIET_SECONDS)

    def _ask(self, verb: str, request: Callable[[], T], key: str = "") -> T:
        """`key` names the object that may be missing."""

        def attempt() -> T:
            try:
                return _interruptibly(request)
            except (BaseError, OSError) as error:
                failure = self._explain(error, verb, key)
            raise failure  # Out here it has no link to obstore's error, which can quote the keys.

        return self._backoff.retry(attempt, StoreAwayError, "the bucket")

    def _explain(self, error: Exception, verb: str, key: str) -> StoreError:
        keys = self._keys()
        text, host = str(error), urlsplit(keys.endpoint).netloc
        status = int(found[1]) if (found := _STATUS.search(text)) else 0
        code = found[1] if (found := _CODE.search(text)) else ""
        cannot = f"Cannot {verb} {self.location}:"
        answer = f"{cannot} {host} answered {status} {code}".strip() + "."
        if status == 416:
            return _PastTheEndError(answer)
        if status == 507 or _FULL.search(code):
            return StoreError(answer, "The bucket is full. Free some room, or raise its limit.")
        if status in (408, 429) or status >= 500 or code in _PASSING:
            return StoreAwayError(answer, "Try again later.")
        if status == 404 and key and code != "NoSuchBucket":
            return MissingObjectError(f"{key} is not in the store at {self.location}.")
        if status == 404:
            return StoreError(answer, "Create the bucket, or correct its name or the endpoint.")
        if code in _WRONG_REGION or "redirect without LOCATION" in text:
            return StoreError(cannot, f"it is not in the region {keys.region}.", keys.advice)
        if code == "RequestTimeTooSkewed":
            return StoreError(answer, "Set this computer's clock right.")
        if status in (401, 403) or code in _WRONG_KEY:
            return StoreError(
                answer, "The key is wrong, has lapsed or may not do that.", keys.advice
            )
        if status:
            return StoreError(answer, "Check that the endpoint is that of an S3 service.")
        return StoreAwayError(cannot, f"no answer from {host}. Check the endpoint and the network.")


def _interruptibly(request: Callable[[], T]) -> T:
    """obstore holds back Ctrl-C until a request ends, so the main thread only waits for one."""
    if threading.current_thread() is not threading.main_thread():
        return request()
    outcome = Future[T]()

    def run() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    waits.wait_until(lambda seconds: wait([outcome], seconds).done, lambda: "the bucket")
    return outcome.result()


@lru_cache(maxsize=8)  # So that connections are used again.
def _connect(location: str, keys: BucketKeys, quiet_seconds: float) -> S3Store:
    """obstore fills each gap from the AWS variables or a metadata address, so none is left."""
    logs.hidden.add(keys.secrets)
    bucket, prefix = split_location(location)
    pair: Any = {"access_key_id": keys.key_id, "secret_access_key": keys.secret}
    config: Any = pair | {
        "endpoint": keys.endpoint,
        "aws_endpoint_url_s3": keys.endpoint,
        "region": keys.region,
        "virtual_hosted_style_request": False,
        "skip_signature": False,
        "unsigned_payload": False,
        "s3_express": False,
        "disable_bulk_delete": True,
    }
    return S3Store(
        bucket,
        prefix=prefix or None,
        config=config,
        # Only so can it be said that there is no session token.
        credential_provider=lambda: pair | {"token": keys.session_token, "expires_at": None},
        client_options={
            "allow_http": is_loopback(keys.endpoint),
            "connect_timeout": timedelta(seconds=10),
            "read_timeout": timedelta(seconds=quiet_seconds),
            "timeout": timedelta(hours=1),
        },
        retry_config={"max_retries": 0},
    )
