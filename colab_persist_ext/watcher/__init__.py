"""The one background process of a `home`, which follows what nobody else follows.

`manager/lookout.py` has what it does for a runtime, and `manager/lifecycle/handover.py` how clients
reach it.
"""
