"""Unrestricted loadings: the extractions, their starts and their derivatives."""
