"""Files and variables on their way to and from a runtime."""
