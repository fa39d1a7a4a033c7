"""Turning whatever a format's library raises into one line that names the file and the cause."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from poem_runtime.errors import PoemError, install_advice

MALFORMED = (ValueError, LookupError, TypeError, ArithmeticError, EOFError, RuntimeError, struct.error)


@contextmanager
def explained(name: object, kind: str, extra: str) -> Iterator[None]:
    try:
        yield
    except PoemError as error:
        raise PoemError(f"{name}: {error}") from error
    except ModuleNotFoundError as error:
        raise PoemError(f"{name}: {kind} files need {error.name}; {install_advice(extra)}") from error
    except MemoryError as error:
        raise PoemError(f"{name}: there is not enough memory to read it") from error
    except OSError as error:
        raise PoemError(f"{name}: {error.strerror or error}") from error
    except MALFORMED as error:
        cause = " ".join(str(error).split()).partition("; use `usecols`")[0][:160]
        raise PoemError(f"{name}: not a valid {kind} file ({cause})") from error
