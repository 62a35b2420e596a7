"""Loadings restricted by a pattern."""
