"""A Colab GPU behind a notebook cell that bills only while it works and never forgets."""
