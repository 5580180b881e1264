"""Regenerates the figures of the manual's performance page. `make performance` runs it."""
