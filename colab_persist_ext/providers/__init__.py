"""Where runtimes come from: Colab, or this computer."""
