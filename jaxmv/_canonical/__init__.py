"""Canonical correlation: the fit, its tests, a loss to train with, and cross-validation."""
