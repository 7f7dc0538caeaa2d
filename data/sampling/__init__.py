"""This package turns frames into augmented samples, and those into batches."""
