"""Heads, which turn feature maps into one task's output."""
