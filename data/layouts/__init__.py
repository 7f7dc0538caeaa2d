"""Each layout finds a data set's files and says how they are encoded. docs/data.md lists them."""
