"""Winograd's minimal filtering algorithm, with its guard against uneven data."""
