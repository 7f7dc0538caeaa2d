"""Measurements that are too slow for the tests. docs/results.md has their figures."""
