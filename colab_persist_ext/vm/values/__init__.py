"""Moves variables between interpreters that differ in Python and library versions.

`parcels` carries one variable and `namespace` stores them all. Both are made of the records
that `sharing` cuts from an object graph, each pickled by `records`. The other modules each
know how to take one family of objects apart.

A pickle names the functions here that put its objects together again. Their modules, names and
parameters are therefore part of the stored format.
"""

from colab_persist_ext.vm.values.namespace import NamespaceReport, load_namespace, save_namespace
from colab_persist_ext.vm.values.parcels import Parcel, pack, unpack

__all__ = ["NamespaceReport", "Parcel", "load_namespace", "pack", "save_namespace", "unpack"]
