"""Colab through Google's public v1beta API, so that we do not stand on the other one alone."""

from colab_persist_ext.providers.colab_api.provider import PublicApiProvider

__all__ = ["PublicApiProvider"]
