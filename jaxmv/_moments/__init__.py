"""Means and covariances: of complete, weighted, chunked, incomplete and ordinal data."""
