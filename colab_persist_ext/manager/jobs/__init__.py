"""Scripts and cells that run with no client attached."""
