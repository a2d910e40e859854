"""Records what the user installed on top of the image, and installs it on the next runtime."""
