"""Where runtimes come from. A new provider is a folder here, and an entry in `_BUILT_IN`.

Another package adds one with an entry point in the group `colab_persist_ext.providers`.
"""

from importlib.metadata import EntryPoint, entry_points

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.providers.base import Machine, Provider, ProviderOptions

__all__ = ["Machine", "Provider", "ProviderOptions", "provider_type"]

_BUILT_IN = {
    "colab": f"{__name__}.colab:ColabProvider",
    "colab-api": f"{__name__}.colab_api:PublicApiProvider",
    "local": f"{__name__}.local:LocalProvider",
}


def provider_type(name: str) -> type[Provider]:
    known = _BUILT_IN
    if name not in known:
        known = known | {entry.name: entry.value for entry in entry_points(group=__name__)}
    if name not in known:
        raise InvalidRequestError(f"Unknown provider {name!r}. Choose from {', '.join(known)}.")
    try:
        found: type[Provider] = EntryPoint(name, known[name], __name__).load()
    except (ImportError, AttributeError) as error:
        raise InvalidRequestError(
            f"The provider {name!r} does not load ({error}). Install its package again."
        ) from error
    return found
