import sys


def get_ipython():
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def get_kernel():
    return get_ipython().kernel


def show(mime_type, value):
    get_ipython().display_pub.publish({mime_type: value, "text/plain": f"<{mime_type}>"})
