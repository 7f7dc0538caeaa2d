"""Turning checked settings into tasks, data sets and networks."""
