"""A Jupyter kernel that runs on this computer and sends its cells to Colab."""
