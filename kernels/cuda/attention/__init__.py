"""Attention, in tiles of scores that never leave registers and shared memory."""
