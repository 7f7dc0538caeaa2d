"""Runs at the start of each of the tests' many short processes, and makes them cheaper."""

import atexit
import gc
import os
import sys

gc.set_threshold(100_000)  # else a quarter of the start goes to collecting garbage
atexit.register(gc.freeze)

if "UNITE_TESTS_FORK_SERVER" in os.environ and not hasattr(sys, "is_fork"):
    import forking

    forking.hand_over()
