"""Shipped as `colab_persist.datasets`, the name under which existing scripts import it."""

from colab_persist_ext.datasets import *  # noqa: F403
