"""Ports and shells of a runtime, over the kernel connection that the client already has."""
