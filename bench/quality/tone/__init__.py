"""Commitment under pressure: tone-matters, the user's own positives, and a drawn set."""
