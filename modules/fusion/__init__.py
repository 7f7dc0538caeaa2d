"""Fusion layers, which let the tasks exchange information after a stage."""
