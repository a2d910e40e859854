"""Ports and shells, carried over the kernel connection that a client already has."""
