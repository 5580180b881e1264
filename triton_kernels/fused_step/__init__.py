"""The decoding step as two launches: `scan` reads the logits once, and `merge` decides each row."""
