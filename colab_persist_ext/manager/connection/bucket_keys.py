"""This computer's keys to a bucket: those that `init` stored for it, or else the AWS variables."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.base import logs
from colab_persist_ext.base.addresses import is_private
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.checkpoints.backends.bucket_address import BucketKeys, split_location
from colab_persist_ext.errors import InvalidRequestError, StoreError

KEY_ID, SECRET = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
ENDPOINT, REGION = "AWS_ENDPOINT_URL", "AWS_REGION"
_TOKEN = "AWS_SESSION_TOKEN"
_FILE = "bucket-keys.json"  # For each bucket's name, the values of the variables above.
_HEADER_TEXT = re.compile(r"[!-~]+")


def find_keys(home: Path, location: str, variables: Mapping[str, str]) -> BucketKeys:
    """Stored keys come first, since the variables may be there for another account."""
    if stored := _read(home / _FILE).get(split_location(location)[0]):
        advice = Advice(
            remedy("Replace the stored keys, endpoint or region with {}.", "save_settings")
        )
        return replace(keys_in(stored), advice=advice)
    if not (variables.get(KEY_ID) and variables.get(SECRET)):
        raise StoreError(
            f"There are no keys for {location}.",
            remedy(f"Store some with {{}}, or set {KEY_ID} and {SECRET}.", "save_settings"),
        )
    return keys_in(variables)


def amended_keys(
    home: Path, location: str, variables: Mapping[str, str], given: Mapping[str, str]
) -> BucketKeys:
    """The keys in `given`. If it has only an endpoint or a region, they are the present ones."""
    present = {} if KEY_ID in given else _variables_of(find_keys(home, location, variables))
    keys = keys_in(present | dict(given))
    return replace(keys, advice="Check the keys, the endpoint and the region.")


def keys_in(variables: Mapping[str, str]) -> BucketKeys:
    def value(*names: str) -> str:
        """The first that is set. It goes into a header, where a stray character would be fatal."""
        for name in names:
            if text := variables.get(name, "").strip():
                if not _HEADER_TEXT.fullmatch(text):
                    raise InvalidRequestError(
                        f"{name} has a space or an odd character. Correct it."
                    )
                return text
        return ""

    region = value(REGION, "AWS_DEFAULT_REGION") or "us-east-1"
    if not re.fullmatch(r"[\w-]+", region):
        raise InvalidRequestError(f"{REGION} is no region. Write it as us-east-1.")
    endpoint = value(f"{ENDPOINT}_S3", ENDPOINT) or f"https://s3.{region}.amazonaws.com"
    _check_endpoint(endpoint)
    advice = f"Check {KEY_ID}, {SECRET}, {ENDPOINT} and {REGION}."
    keys = BucketKeys(
        endpoint.rstrip("/"), region, value(KEY_ID), value(SECRET), value(_TOKEN) or None, advice
    )
    if not (keys.key_id and keys.secret):
        raise InvalidRequestError(f"Give both the key's id and its secret: {KEY_ID} and {SECRET}.")
    logs.hidden.add(keys.secrets)
    return keys


def store_keys(home: Path, location: str, keys: BucketKeys) -> None:
    """Only this user can read the file."""
    stored = _read(home / _FILE) | {split_location(location)[0]: _variables_of(keys)}
    write_atomically(home / _FILE, json.dumps(stored, indent=2))


def _variables_of(keys: BucketKeys) -> dict[str, str]:
    pair = {KEY_ID: keys.key_id, SECRET: keys.secret, _TOKEN: keys.session_token or ""}
    return {ENDPOINT: keys.endpoint, REGION: keys.region} | pair


def _read(path: Path) -> dict[str, dict[str, str]]:
    try:
        stored = json.loads(path.read_bytes())
        return {name: {k: v.strip() for k, v in each.items()} for name, each in stored.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, AttributeError):
        pass  # The error would carry the file's text along.
    raise InvalidRequestError(
        f"Cannot read {path}.", remedy("Remove it, and run {} again.", "save_settings")
    )


def _check_endpoint(url: str) -> None:
    if not (is_private(url) and re.fullmatch(r"[\w.:/\[\]~-]+", url)):
        raise InvalidRequestError(
            f"The endpoint ({ENDPOINT}) must be a plain HTTPS address, such as "
            "https://s3.hf.co/NAMESPACE. HTTP will do only on this computer."
        )
