"""Where calls into a kernel land. Results travel in the reply, which Jupyter never drops."""

import importlib
import json

from colab_persist_ext.protocol import wire


class JsonRepr:
    """A kernel sends back the `repr` of an expression, so ours is JSON."""

    def __init__(self, **fields: object) -> None:
        self._text = wire.dumps(fields)

    def __repr__(self) -> str:
        return self._text


def call(module: str, function: str, arguments: str) -> JsonRepr:
    try:
        target = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        return JsonRepr(result=target(**json.loads(arguments)))
    except Exception as error:
        return JsonRepr(error=wire.encode_error(error))
