"""Predicting for images and videos, and writing the files."""
