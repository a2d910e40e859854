"""Tags on a cell's output, by which a part of it can be cleared."""

import contextlib
import sys
import uuid

from google.colab import _ipython

_active = set()


@contextlib.contextmanager
def use_tags(tags, append=True):
    wanted = set(_listed(tags))
    added, removed = wanted - _active, set() if append else _active - wanted
    _retag(added, removed)
    try:
        yield _active
    finally:
        _retag(removed, added)


@contextlib.contextmanager
def temporary():
    tag = str(uuid.uuid4())
    with use_tags(tag):
        yield tag
    clear(output_tags=tag)


def clear(wait=False, output_tags=()):
    """Clear the output that has all these tags. With none, that is all of it."""
    if publisher := _flushed_publisher():
        publisher.session.send(
            publisher.pub_socket,
            "clear_output",
            {"wait": wait, "output_tags": _listed(output_tags)},
            parent=publisher.parent_header,
            ident=publisher.topic,
        )


def _retag(added, removed):
    _active.update(added)
    _active.difference_update(removed)
    if publisher := _flushed_publisher():
        change = {"nodisplay": True, "add_tags": list(added), "remove_tags": list(removed)}
        publisher.publish({}, metadata={"outputarea": change})


def _flushed_publisher():
    sys.stdout.flush()
    sys.stderr.flush()
    shell = _ipython.get_ipython()
    return shell and shell.display_pub


def _listed(tags):
    return [tags] if isinstance(tags, str) else list(tags)
