"""The page that `unite report` writes."""
