"""Whole files of requests: `rows` reads, `requests` makes tasks, `running` answers, `results` reads back."""
