"""This package has the optimiser, the callbacks, the feature cache, and runs without a master."""
