"""For the tests' many short processes, a quarter of whose start goes to collecting garbage."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
