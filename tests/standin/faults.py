"""The switches that make the stand-in misbehave. Events, such as a reclaim, are methods of `VM`."""

from dataclasses import dataclass
from enum import Enum, auto


class Refusal(Enum):
    """An answer to an assign request, as an HTTP status and the `outcome` in its body."""

    NO_QUOTA = (200, 1)
    USAGE_TIME_SPENT = (200, 2)
    DENYLISTED = (200, 5)
    NOT_ENTITLED = (400, None)
    UNAUTHORIZED = (401, None)
    TOO_MANY_VMS = (412, None)
    OUT_OF_STOCK = (503, None)


class Consent(Enum):
    """What the account's owner does when a VM asks for Drive."""

    AUTOMATIC = auto()
    BY_LINK = auto()  # Granted by a GET of the link.
    WITHHELD = auto()


@dataclass(slots=True)
class Faults:
    """A flag holds until it is cleared. A number counts down as the fault occurs."""

    refusal: Refusal | None = None
    out_of_stock: tuple = ()  # Accelerators, by Colab's names.
    most_vms: int | None = None
    granted_accelerator: str | None = None  # Colab's name for it, such as "T4" or "NONE".
    grant_held: bool = False  # The VM appears once this is cleared, even if the client has gone.
    assign_reply_held: bool = False  # The VM exists, and the reply waits.
    assign_reply_lost: bool = False  # The connection drops. See `deliver_late_vms`.
    assign_reply_sparse: bool = False  # The VM exists, and the reply leaves out every field.
    replies_lost: int = 0  # HTTP requests that take effect, and whose connection then drops.
    listing_down: bool = False
    listing_omissions: int = 0  # Listings that succeed and leave out every VM.
    listing_lags: int = 0  # Listings that still show the VMs that have gone.
    usage_down: bool = False
    release_ignored: bool = False  # Also when a VM asks for its own release.
    sign_in_revoked: bool = False
    token_lifetime: float = 3600  # Of the proxy tokens that are issued from now on.
    stale_token_status: int = 404  # Colab answers with 404 or 401.
    proxy_down: bool = False  # 502 for new requests. Open websockets stay.
    body_limit: int = 100 * 2**20
    files_route: int | None = None  # The status that /files answers with, instead of the file.
    strict_uploads: bool = True  # 400 for an upload without the fields that Google's CLI sends.
    merge_output: bool = False  # Stream messages close in time become one, with the first metadata.
    strip_metadata: bool = False  # A kernel's messages keep only the metadata that is Colab's.
    binary_frames: str = (
        "passed"  # From a client. Or "emptied" of buffers, or "refused" by a close.
    )
    consent: Consent = Consent.AUTOMATIC
    consent_token: str = "same"  # Consent counts for the link's XSRF token, or a "fresh" one.
    mount_failures: int = 0
    second_mount_failing: bool = False  # On each VM, every mount after the first that worked.
    mount_drops: int = 0  # Mounts that die as soon as they hold a checkpoint that is not uploaded.
    flush_failing: bool = False
    flush_held: bool = False
    unmount_lag: float = 0  # Seconds that a flushed mount stays in the table, giving errno 107.
    latency: float = 0  # Seconds added to each round trip between a client and the stand-in.

    def occurs(self, counter):
        """Use up one occurrence of a counted fault, if any is left."""
        left = getattr(self, counter)
        setattr(self, counter, max(left - 1, 0))
        return left > 0
