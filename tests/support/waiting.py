import time


def until(condition, timeout=120):
    """Return the first true value of `condition()`."""
    deadline, used = time.monotonic() + timeout, time.thread_time()
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {timeout} s"
        # A costly condition is looked at less often, which leaves the cores to the work awaited.
        time.sleep(min(max(0.02, 9 * (time.thread_time() - used)), 0.2))
        used = time.thread_time()
    return value
