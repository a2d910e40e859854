"""A Jupyter kernel whose cells run on Colab. It is a local one, so it outlives its runtimes."""
