"""Colab through Google's public v1beta API, as an alternative to the API of its own clients."""

from colab_persist_ext.providers.colab_api.provider import PublicApiProvider

__all__ = ["PublicApiProvider"]
