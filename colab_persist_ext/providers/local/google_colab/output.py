from .errors import NeedsColabError


def clear(wait: bool = False) -> None:
    from IPython.display import clear_output

    clear_output(wait)


def enable_custom_widget_manager() -> None:
    """Jupyter needs none."""


def eval_js(script: str, ignore_result: bool = False, timeout_sec: float | None = None) -> None:
    raise NeedsColabError("output.eval_js")
