"""Where runtimes come from. A new provider is a folder here, and an entry in `_BUILT_IN`.

Another package adds one with an entry point in the group `colab_persist_ext.providers`.
"""

import pkgutil

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.providers.base import Machine, Provider, ProviderOptions

__all__ = ["Machine", "Provider", "ProviderOptions", "check_provider", "provider_type"]

_BUILT_IN = {
    "colab": f"{__name__}.colab:ColabProvider",
    "colab-api": f"{__name__}.colab_api:PublicApiProvider",
    "local": f"{__name__}.local:LocalProvider",
}


def check_provider(name: str) -> None:
    """Raise for an unknown name. Built-in providers are not imported, since that is slow."""
    if name not in _BUILT_IN:
        provider_type(name)


def provider_type(name: str) -> type[Provider]:
    known = _BUILT_IN
    if name not in known:
        from importlib.metadata import entry_points

        known = known | {e.name: f"{e.module}:{e.attr}" for e in entry_points(group=__name__)}
    if name not in known:
        raise InvalidRequestError(f"Unknown provider {name!r}. Choose from {', '.join(known)}.")
    try:
        found: type[Provider] = pkgutil.resolve_name(known[name])
    except (ImportError, AttributeError) as error:
        raise InvalidRequestError(
            f"The provider {name!r} does not load ({error}). Install its package again."
        ) from error
    return found
