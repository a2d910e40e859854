"""The parts of `google.colab` that deal with Drive and the runtime's release."""
