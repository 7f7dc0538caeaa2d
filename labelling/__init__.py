"""Choosing the points to label next, and the page that asks about them."""
