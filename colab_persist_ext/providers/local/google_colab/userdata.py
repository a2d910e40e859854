from .errors import Error


class SecretNotFoundError(Error):
    def __init__(self, key: str) -> None:
        super().__init__(f"There is no secret {key}.")


class NotebookAccessError(Error):
    """Notebooks catch it. Nothing here raises it."""


def get(key: str) -> str:
    raise SecretNotFoundError(key)
