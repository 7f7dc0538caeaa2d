"""Scoring models and saved predictions."""
