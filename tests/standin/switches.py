"""What Colab's proxy is not known to carry, since Google's own CLI does not rely on it."""

from dataclasses import dataclass

from tests.standin.faults import Faults


@dataclass(slots=True)
class ProxyFaults(Faults):
    strip_request_metadata: bool = False  # A client's messages keep only Colab's own metadata.
    strip_reply_keys: bool = False  # A reply keeps only the keys of Jupyter's specification.
    drop_control_channel: bool = False
    drop_pongs: bool = False
    drop_unsolicited_comms: bool = False  # All but those of a comm that the client has opened.
    expression_limit: int | None = None  # Longer `user_expressions` are dropped, both ways.
    strip_sizes: bool = False  # From a folder's listing.

    def set_proxy(self, switches):
        """Turn these of the proxy's switches on, and all its others off."""
        for name in PLAINEST:
            setattr(self, name, switches.get(name, getattr(ProxyFaults(), name)))


PLAINEST = {
    "strip_request_metadata": True,
    "strip_metadata": True,
    "strip_reply_keys": True,
    "merge_output": True,
    "binary_frames": "refused",
    "drop_control_channel": True,
    "drop_pongs": True,
    "drop_unsolicited_comms": True,
    "expression_limit": 256,
    "files_route": 404,
    "strip_sizes": True,
}
WITH_WIDGETS = PLAINEST | {"drop_unsolicited_comms": False, "binary_frames": "passed"}
TRANSPARENT = {}
