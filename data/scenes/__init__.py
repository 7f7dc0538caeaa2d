"""Train on maps and scans: scenes that are cut into blocks, with labels that lie on the map."""
