"""What Colab's proxy may do to the messages between a kernel and a client."""

import asyncio
import json
import struct

COLABS_METADATA = ("colab", "colab_msg_id", "colab_request_type")
MERGE_SECONDS = 0.02
_ANY_REPLY = {"status", "ename", "evalue", "traceback"}
_REPLY_KEYS = {
    "execute_reply": {"execution_count", "payload", "user_expressions"},
    "inspect_reply": {"found", "data", "metadata"},
    "complete_reply": {"matches", "cursor_start", "cursor_end", "metadata"},
}


class Rewriter:
    """Passes a kernel's frames on in order. Those with buffers are binary, and `None` is the end.

    `from_client` does the same for the other direction, and returns the frame.
    """

    def __init__(self, faults, deliver):
        self._faults = faults
        self._deliver = deliver
        self._held = None
        self._opened_comms = set()

    def from_client(self, frame):
        """`None` if it is dropped."""
        return _edited(frame, self._edit_request)

    def put(self, frame):
        if frame and not (frame := _edited(frame, self._edit_response)):
            return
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

    def _edit_request(self, message):
        if message["header"]["msg_type"] == "comm_open":
            self._opened_comms.add(message["content"]["comm_id"])
        return self._edit(message, self._faults.strip_request_metadata)

    def _edit_response(self, message):
        kind, content = message["header"]["msg_type"], message["content"]
        is_foreign = kind.startswith("comm_") and content.get("comm_id") not in self._opened_comms
        if is_foreign and self._faults.drop_unsolicited_comms:
            return None
        if kind in _REPLY_KEYS and self._faults.strip_reply_keys:
            message = message | {"content": _only(content, _ANY_REPLY | _REPLY_KEYS[kind])}
        return self._edit(message, self._faults.strip_metadata)

    def _edit(self, message, strip_metadata):
        content, limit = message["content"], self._faults.expression_limit
        if message.get("channel") == "control" and self._faults.drop_control_channel:
            return None
        if limit is not None and len(json.dumps(content.get("user_expressions", {}))) > limit:
            message = message | {"content": content | {"user_expressions": {}}}
        if strip_metadata:
            message = message | {"metadata": _only(message["metadata"], COLABS_METADATA)}
        return message

    def _release(self):
        if self._held:
            self._timer.cancel()
            self._deliver(json.dumps(self._held))
            self._held = None


def _source(stream):
    return stream["parent_header"].get("msg_id"), stream["content"]["name"]


def _only(fields, keys):
    return {key: value for key, value in fields.items() if key in keys}


def _edited(frame, edit):
    """A binary frame is a count, that many offsets, the JSON and the buffers."""
    start, end = 0, len(frame)
    if isinstance(frame, bytes):
        count, start, second = struct.unpack_from("!III", frame)
        end = second if count > 1 else end
    message = json.loads(frame[start:end])
    if (edited := edit(message)) is None:
        return None
    if edited == message:
        return frame
    if isinstance(frame, str):
        return json.dumps(edited)
    text = json.dumps(edited, ensure_ascii=False, separators=(",", ":")).encode()
    return frame[:start] + text.ljust(end - start) + frame[end:]  # Padding keeps the offsets.
