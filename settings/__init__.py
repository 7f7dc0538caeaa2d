"""The schema, and the way from experiment files to checked settings, data sets and networks."""
