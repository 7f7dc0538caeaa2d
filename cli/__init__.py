"""The `unite` command. The Python names are private: see docs/python.md.

Modules here import the trial's code inside functions: which folder it comes from depends on the
arguments, and `--help` should not wait for torch.
"""
