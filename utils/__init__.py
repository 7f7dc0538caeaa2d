"""Tasks, optimisation, checkpoints and the local runner. Private: see docs/python.md."""
