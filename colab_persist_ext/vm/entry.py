"""Where calls into a kernel land. Results travel in the reply, which Jupyter never drops."""

import importlib
import json

from colab_persist_ext.protocol import wire


class JsonRepr:
    """A kernel sends back the `repr` of an expression, so ours is JSON."""

    def __init__(self, reply: object) -> None:
        self._text = json.dumps(reply)

    def __repr__(self) -> str:
        return self._text


def call(module: str, method: str, arguments: str) -> JsonRepr:
    def answer() -> object:
        router = importlib.import_module(f"{__package__}.{module}").router
        return router.answer(method, json.loads(arguments))

    return JsonRepr(wire.reply_to(answer))
