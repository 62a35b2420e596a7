"""Optimisers, eigenproblems and their derivatives. Nothing here knows any statistics."""
