"""Moves variables between interpreters that differ in Python and library versions.

`parcels` carries one variable and `namespace` stores them all. Both are made of the records
that `sharing` cuts from an object graph, each pickled by `records`. The other modules each
know how to take one family of objects apart.

A pickle names the functions here that put its objects together again. Their modules, names and
parameters are therefore part of the stored format.
"""

from colab_persist_ext.vm.values.namespace import (
    LOCALS,
    Limits,
    NamespaceReport,
    Snapshot,
    load_namespace,
    over_the_limit,
    read_values,
    save_namespace,
    user_variables,
)
from colab_persist_ext.vm.values.parcels import Parcel, pack, unpack

__all__ = [
    "LOCALS",
    "Limits",
    "NamespaceReport",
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
