"""Turns a request's messages or tokens into the prompt of each branch."""
