from google.colab.output._page import eval_js, serve_kernel_port_as_iframe
from google.colab.output._tags import clear, temporary, use_tags

__all__ = ["clear", "eval_js", "serve_kernel_port_as_iframe", "temporary", "use_tags"]
