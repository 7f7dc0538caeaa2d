"""The schema of the settings, and reading experiment files into checked values, with no torch."""
