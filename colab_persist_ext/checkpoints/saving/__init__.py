"""Reading a folder into a checkpoint."""
