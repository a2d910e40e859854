"""Looking at how things stand, and trying whether they work."""
