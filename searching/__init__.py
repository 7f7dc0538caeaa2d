"""Running a Determined search on one machine, with Optuna."""
