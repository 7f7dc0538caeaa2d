"""Planning a run from a data set: measuring it, choosing the settings, and timing them."""
