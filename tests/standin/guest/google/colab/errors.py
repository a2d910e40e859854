class Error(Exception):
    """What libraries catch around a call to `google.colab`."""


class AuthorizationError(Error):
    """The VM got no credentials."""


class RuntimeManagementError(Error):
    """The runtime could not ask for its own release."""
