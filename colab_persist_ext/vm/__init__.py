"""Code that runs on the runtime: the supervisor, and its agents inside the kernels."""
