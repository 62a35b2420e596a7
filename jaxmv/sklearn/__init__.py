"""scikit-learn estimators over ``efa`` and ``cca``, which follow scikit-learn's classes of the same names.

Where the functions refuse data that scikit-learn accepts, the estimators accept it too: a constant column gets zero
weight, and a model that the data cannot determine is fitted with a ``FitWarning``.
"""

from .._arrays.optional import require

require("sklearn", "sklearn")

from ._base import Columns  # noqa: E402
from ._cca import CCA, Side  # noqa: E402
from ._factor_analysis import FactorAnalysis, Unidentified  # noqa: E402

__all__ = ["CCA", "FactorAnalysis"]

_Columns, _Side, _Unidentified = Columns, Side, Unidentified  # The names in pickles from version 0.1.0.
