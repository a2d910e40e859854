"""Cells that a client watches to their end."""
