"""Running, timing, judging and printing. It knows nothing of factor analysis."""
