"""The link to one runtime: its token, its calls, its Drive, and reconnecting."""
