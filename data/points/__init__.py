"""This package reads labels that are single points, and turns them into masks."""
