"""From files to augmented samples. Private: see docs/python.md."""
