"""Continue past unreadable inputs, and report all input errors when the command ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jbc.errors import InputError


@contextmanager
def defer_input_errors() -> Iterator[Callable[[InputError], None]]:
    """Yield a callback that records an error, and raise one combined `InputError` on exit.

    An `InputError` that the block raises is included. The combined error has the first error's
    code, since later errors are often its consequences.
    """
    errors: list[InputError] = []
    try:
        yield errors.append
    except InputError as error:
        errors.append(error)
    if errors:
        raise InputError("\n".join(str(error) for error in errors), code=errors[0].code)
