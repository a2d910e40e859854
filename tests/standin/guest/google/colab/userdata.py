"""Secrets, which the client holds."""

import threading

from google.colab import _message, errors

_one_at_a_time = threading.Lock()


class NotebookAccessError(errors.Error):
    def __init__(self, key):
        super().__init__(f"This notebook may not read the secret {key}.")


class SecretNotFoundError(errors.Error):
    def __init__(self, key):
        super().__init__(f"There is no secret {key}.")


class TimeoutException(errors.Error):
    def __init__(self, key):
        super().__init__(f"Nobody answered the request for the secret {key}.")


def get(key):
    if not isinstance(key, str) or key.split() != [key]:
        raise ValueError(f"{key!r} cannot name a secret.")
    with _one_at_a_time:
        secret = _message.blocking_request("GetSecret", request={"key": key}, timeout_sec=10)
    if not secret:
        raise TimeoutException(key)
    if not secret.get("exists"):
        raise SecretNotFoundError(key)
    if not secret.get("access"):
        raise NotebookAccessError(key)
    return secret.get("payload", "")
