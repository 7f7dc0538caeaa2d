"""Copying an experiment's results from a Determined master into an ordinary folder."""
