"""The errors that callers are expected to handle."""


class InputError(ValueError):
    """Something that the caller gave cannot be used. One line names it, the cause and the way out."""


class NotFiniteError(InputError):
    """Its argument says what was computed."""

    def __str__(self) -> str:
        return f"the {self.args[0]} are NaN or infinite; check the inputs, or use bfloat16 or float32"
