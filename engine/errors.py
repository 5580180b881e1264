"""The one error that callers are expected to handle."""


class InputError(ValueError):
    """Something that the caller gave cannot be used. One line names it, the cause and the way out."""
