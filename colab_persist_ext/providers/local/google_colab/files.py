from .errors import NeedsColabError


def download(filename: str) -> None:
    raise NeedsColabError("files.download")


def upload(target_dir: str = "") -> dict[str, bytes]:
    raise NeedsColabError("files.upload")
