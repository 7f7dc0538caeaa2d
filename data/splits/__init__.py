"""This package finds the images that show the same thing, and holds some out of training."""
