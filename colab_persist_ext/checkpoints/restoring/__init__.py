"""Writing a checkpoint into a folder."""
