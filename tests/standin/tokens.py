import secrets
import time


class Tokens:
    """Issues tokens of one kind, each good for one subject and a limited time."""

    def __init__(self, kind):
        self._kind = kind
        self._valid = {}
        self.issued = []

    def issue(self, subject, lifetime=3600):
        token = f"{self._kind}-{secrets.token_hex(12)}"
        self._valid[token] = (subject, time.monotonic() + lifetime)
        self.issued.append(token)
        return token

    def subject(self, token):
        """What the token was issued for, or `None` if it is unknown or has expired."""
        subject, expiry = self._valid.get(token, (None, 0))
        return subject if time.monotonic() < expiry else None

    def expire(self, tokens):
        for token in tokens:
            self._valid.pop(token, None)

    def expire_all(self):
        self._valid.clear()
