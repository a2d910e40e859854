"""What is behind `resumable`. It runs in a kernel or in a script."""
