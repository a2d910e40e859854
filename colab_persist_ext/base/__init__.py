"""Plumbing that knows nothing of Colab: logs, masking, atomic writes, processes, threads, HTTP."""
