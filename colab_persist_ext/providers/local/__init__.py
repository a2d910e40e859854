"""Runtimes on this computer: free, without sign-in, and reached exactly as Colab's are."""

from colab_persist_ext.providers.local.provider import LocalProvider

__all__ = ["LocalProvider"]
