"""The one error that users are meant to read."""


class PoemError(ValueError):
    """Bad input or an unusable environment. The message is one line and names the cause."""


def install_advice(extra: str) -> str:
    """The project is installed from its source, so the command names a folder and not a package."""
    return f"install the {extra} extra: pip install '.[{extra}]' in a clone of poem-edge"
