"""This package chooses the points to label next, asks about them, and audits labels."""
