"""Where a bucket is, and the keys to it. Apart from the store, so that it needs no S3 client."""

import re
from dataclasses import dataclass, field

from colab_persist_ext.errors import InvalidRequestError

SCHEME = "s3://"
_LOCATION = re.compile(
    r"s3://([a-z0-9][\w.-]{0,254})((?:/(?!\.\.?(?:/|$))[\w.=-]+)*)/?", re.A | re.I
)


@dataclass(frozen=True)
class BucketKeys:
    endpoint: str
    region: str
    key_id: str = field(repr=False)
    secret: str = field(repr=False)
    session_token: str | None = field(default=None, repr=False)
    # What to do if they are refused, which depends on where they came from.
    advice: str = field(default="", compare=False)

    @property
    def secrets(self) -> list[str]:
        return [value for value in (self.secret, self.session_token) if value]


def is_bucket(location: str) -> bool:
    return location.lower().startswith(SCHEME)


def split_location(location: str) -> tuple[str, str]:
    """The bucket and the prefix, which may be empty."""
    if not (match := _LOCATION.fullmatch(location)):
        # The text is not repeated, since some tools take keys as part of such an address.
        raise InvalidRequestError(
            "Write a bucket as s3://BUCKET or s3://BUCKET/PREFIX, with letters, digits and . _ - "
            "in each part, and no keys."
        )
    return match[1], match[2].lstrip("/")


def usual_spelling(location: str) -> str:
    return SCHEME + "/".join(filter(None, split_location(location)))
