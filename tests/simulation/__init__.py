"""The real client and the real supervisor in one process, on a clock that the test moves."""
