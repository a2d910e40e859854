"""Which release this is."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("colab-persist-ext")
    except metadata.PackageNotFoundError:
        return "unknown"
