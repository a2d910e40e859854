"""Requests, replies and errors in the shapes that Drive uses."""

import json
import re
from dataclasses import dataclass, field
from email.message import Message


@dataclass
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: Message
    body: bytes


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


class ApiError(Exception):
    def __init__(self, status, reason, message):
        error = {"domain": "global", "reason": reason, "message": message}
        document = {"error": {"code": status, "message": message, "errors": [error]}}
        self.reply = json_reply(document, status=status)


def json_reply(document, fields=None, status=200):
    body = json.dumps(select(document, fields) if fields else document).encode()
    return Reply(status, body, {"Content-Type": "application/json; charset=UTF-8"})


def select(document, fields):
    """Keep only what a mask such as `nextPageToken,files(id,name)` asks for."""
    if isinstance(document, list):
        return [select(item, fields) for item in document]
    if fields == "*":
        return document
    return {
        name: select(document[name], inner) if inner else document[name]
        for name, inner in re.findall(r"(\w+)(?:\(([^)]*)\))?", fields)
        if name in document
    }
