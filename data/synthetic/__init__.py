"""This package renders the built-in data set."""
