"""A client for the REST and websocket APIs of a Jupyter server."""
