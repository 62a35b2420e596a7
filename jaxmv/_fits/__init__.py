"""``efa`` and ``cfa``: from data, through an estimator, to a ``FactorFit``."""
