"""Shows a page that a runtime serves, through a forwarded port."""

from html import escape
from typing import Any
from urllib.parse import quote

from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.manager.results import Forward
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.presentation import style
from colab_persist_ext.protocol.records import PORT_MIME


def framed(manager: SessionManager, runtime: str, data: dict[str, Any]) -> dict[str, Any]:
    """What to display in place of the runtime's own note of its page."""
    try:
        page = data[PORT_MIME]
        return page_bundle(
            manager.forward(int(page["port"]), runtime=runtime),
            str(page["path"]),
            int(page["height"]),
        )
    except (ColabPersistError, LookupError, TypeError, ValueError) as error:
        return {"text/plain": f"A page of the runtime cannot be shown: {error}"}


def page_bundle(forward: Forward, path: str = "", height: int = 0) -> dict[str, Any]:
    path = quote(path.lstrip("/"), safe="/?&=%#")
    start = f"Port {forward.port} of runtime {forward.runtime!r} is at "
    source, shown = escape(forward.entrance + path), forward.url + path
    link = f'<a href="{source}" target="_blank" style="color: {style.ACCENT}">{escape(shown)}</a>'
    html = f'<div style="{style.TEXT}">{escape(start)}{link}</div>'
    if height:
        html += f'<iframe src="{source}" width="100%" height="{height}" style="border: 0"></iframe>'
    return {"text/plain": start + shown, "text/html": html}
