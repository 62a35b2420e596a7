"""The factor model, its extractions, and exploratory and confirmatory fits."""
