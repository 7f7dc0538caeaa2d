"""The schema of the settings, and the reading of experiment files and their values."""
