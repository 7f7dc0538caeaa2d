"""This package turns masks into rows of numbers. It needs no model. `rows.py` is the way in."""
