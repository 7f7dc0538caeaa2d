"""Trunks, which turn an image into feature maps, stage by stage."""
