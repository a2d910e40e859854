from .errors import NeedsColabError


def clear(wait: bool = False) -> None:
    from IPython.display import clear_output

    clear_output(wait)


def enable_custom_widget_manager() -> None:
    """Does nothing, since Jupyter shows custom widgets by itself."""


def eval_js(script: str, ignore_result: bool = False, timeout_sec: float | None = None) -> None:
    raise NeedsColabError("output.eval_js")


def serve_kernel_port_as_iframe(
    port: int, path: str = "/", width: str = "100%", height: str = "400", **_: object
) -> None:
    from IPython.display import IFrame, display

    display(IFrame(f"http://localhost:{port}{path}", width, height))


def serve_kernel_port_as_window(port: int, path: str = "/", **_: object) -> None:
    serve_kernel_port_as_iframe(port, path)
