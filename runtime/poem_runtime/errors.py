"""The one error that users are meant to read."""


class PoemError(ValueError):
    """Bad input or an unusable environment. The message is one line and names the cause."""
