"""Rotation criteria, the search over transforms, and alignment."""
