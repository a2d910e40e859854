"""A project's checkpoints: listing them, and bringing one back."""
