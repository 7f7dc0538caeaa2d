"""The few things that every other folder needs."""
