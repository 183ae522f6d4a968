"""Polling for tests that monitor other processes."""

import time


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"Timed out after {timeout} s."
        time.sleep(0.1)
