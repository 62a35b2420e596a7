"""How many factors, how sure the estimates are, and whether a model or an association holds."""
