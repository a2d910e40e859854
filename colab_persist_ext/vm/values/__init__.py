"""Moves variables between interpreters that differ in Python and library versions.

`parcels` carries one variable and `saving` stores them all. Both are made of the records that
`sharing` cuts from an object graph, each pickled by `records`. The other modules each know how to
take one family of objects apart, and `vm.libraries` knows the ways of particular libraries.

A pickle names the functions here that put its objects together again. Their modules, names and
parameters are therefore part of the stored format.
"""

from colab_persist_ext.vm.values.loading import load_namespace, read_values
from colab_persist_ext.vm.values.namespace import LOCALS, NamespaceReport, user_variables
from colab_persist_ext.vm.values.parcels import Parcel, pack, unpack
from colab_persist_ext.vm.values.saving import Limits, Snapshot, over_the_limit, save_namespace
from colab_persist_ext.vm.values.staging import NotOnHubError

__all__ = [
    "LOCALS",
    "Limits",
    "NamespaceReport",
    "NotOnHubError",
    "Parcel",
    "Snapshot",
    "load_namespace",
    "over_the_limit",
    "pack",
    "read_values",
    "save_namespace",
    "unpack",
    "user_variables",
]
