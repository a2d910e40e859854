class Error(Exception):
    """What libraries catch around a call to `google.colab`."""


class NeedsColabError(Error):
    def __init__(self, function: str) -> None:
        super().__init__(f"{function} needs Colab's own web page, which this code does not have.")
