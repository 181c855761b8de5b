"""Reverse-mode differentiation, for the tape and for networks."""
