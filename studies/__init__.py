"""Studies: rows of settings, each trained at several seeds, on this machine or on a master."""
