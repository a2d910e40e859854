"""Where calls into a kernel land."""

import functools
import importlib
import json
from typing import Any

from IPython.core.getipython import get_ipython

from colab_persist_ext.base.logs import logged
from colab_persist_ext.protocol import envelopes, wire


class JsonRepr:
    """Callers are sent the `repr` of an expression, so ours is JSON."""

    def __init__(self, reply: object) -> None:
        self._text = json.dumps(reply)

    def __repr__(self) -> str:
        return self._text


def call(module: str, method: str, arguments: str) -> JsonRepr:
    def answer() -> object:
        router = importlib.import_module(f"{__package__}.{module}").router
        return router.answer(method, json.loads(arguments))

    _bypass_ipython()
    return JsonRepr(wire.reply_to(answer))


@functools.cache
def _bypass_ipython() -> None:
    """Later calls are plain Python. IPython would hash and keep the text of each, however long."""
    shell: Any = get_ipython()
    execute = shell.kernel.do_execute

    @functools.wraps(execute)
    async def do_execute(code: str, *args: Any, **kwargs: Any) -> Any:
        if not code.startswith(envelopes.CALL_HEADING):
            return await execute(code, *args, **kwargs)
        with logged(KeyboardInterrupt):  # A call that gets no answer is made again.
            exec(code, {})
        return {"status": "ok", "execution_count": shell.kernel.execution_count}

    shell.kernel.do_execute = do_execute
