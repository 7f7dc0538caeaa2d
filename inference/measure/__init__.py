"""This package finds the masks of labels and predictions, and tabulates their measures."""
