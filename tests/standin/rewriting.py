"""What Colab's proxy may do to a kernel's messages on their way to a client."""

import asyncio
import json
import struct

COLABS_METADATA = ("colab_msg_id", "colab_request_type")
MERGE_SECONDS = 0.02


class Rewriter:
    """Passes frames on in order. Those with buffers are binary, and `None` is the end."""

    def __init__(self, faults, deliver):
        self._faults = faults
        self._deliver = deliver
        self._held = None

    def put(self, frame):
        if frame and self._faults.strip_metadata:
            frame = _stripped(frame) if isinstance(frame, str) else _stripped_binary(frame)
        message = json.loads(frame) if self._faults.merge_output and isinstance(frame, str) else {}
        if message.get("msg_type") != "stream":
            self._release()
            self._deliver(frame)
        elif self._held and _source(self._held) == _source(message):
            self._held["content"]["text"] += message["content"]["text"]
        else:
            self._release()
            self._held = message
            self._timer = asyncio.get_running_loop().call_later(MERGE_SECONDS, self._release)

    def _release(self):
        if self._held:
            self._timer.cancel()
            self._deliver(json.dumps(self._held))
            self._held = None


def _source(stream):
    return stream["parent_header"].get("msg_id"), stream["content"]["name"]


def _stripped(text):
    message = json.loads(text)
    kept = {key: value for key, value in message["metadata"].items() if key in COLABS_METADATA}
    return json.dumps(message | {"metadata": kept}, ensure_ascii=False, separators=(",", ":"))


def _stripped_binary(frame):
    """The frame is a count, that many offsets, the JSON and the buffers. Padding keeps them."""
    count, start, end = struct.unpack_from("!III", frame)
    end = end if count > 1 else len(frame)
    return frame[:start] + _stripped(frame[start:end]).encode().ljust(end - start) + frame[end:]
