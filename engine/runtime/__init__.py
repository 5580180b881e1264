"""Requests, their admission, and the step loop."""
