"""Runtimes on Google Colab, and the sign-in that they need."""

from colab_persist_ext.providers.colab.provider import GOOGLE_URL, ColabProvider

__all__ = ["GOOGLE_URL", "ColabProvider"]
