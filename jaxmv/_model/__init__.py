"""The factor model: its algebra, scores and likelihood, and what an estimator of it must offer."""
