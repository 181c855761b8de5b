"""Scaled dot-product attention, tiled so that no array of all the scores exists (arXiv:2205.14135)."""
