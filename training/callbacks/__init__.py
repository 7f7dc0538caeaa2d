"""These Determined callbacks and reducers do the trial's work between its steps."""
