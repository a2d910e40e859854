"""A runtime from its request to its release. Only this room changes its state."""
