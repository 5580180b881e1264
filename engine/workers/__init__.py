"""Runners feed tokens to a model and own the cache that this needs."""
