"""This package runs a Determined search on one machine, with Optuna."""
