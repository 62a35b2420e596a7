"""Rotation criteria with parameters, for ``rotate``, ``fit.rotate`` and ``efa(rotation=...)``.

Calling one on loadings (..., p, m) gives its value, and ``.gradient`` its gradient.
"""

from ._rotation.criteria import (
    Bentler,
    Bifactor,
    CrawfordFerguson,
    Equamax,
    Geomin,
    Infomax,
    Oblimin,
    Parsimax,
    Promax,
    Quartimax,
    Quartimin,
    Target,
    Varimax,
)

__all__ = [
    "Bentler",
    "Bifactor",
    "CrawfordFerguson",
    "Equamax",
    "Geomin",
    "Infomax",
    "Oblimin",
    "Parsimax",
    "Promax",
    "Quartimax",
    "Quartimin",
    "Target",
    "Varimax",
]
