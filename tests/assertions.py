"""Assertions on the code of an `InputError`, which is stable while its wording may change."""

from contextlib import contextmanager

import pytest

from jbc.errors import InputError


@contextmanager
def raises_input_error(code, *expected_values):
    """Assert that the block raises an `InputError` with `code`.

    `expected_values` are the file names, options and numbers that the message must contain.
    """
    with pytest.raises(InputError) as exception_info:
        yield exception_info
    _assert_error_matches(exception_info.value, code, expected_values, str(exception_info.value))


def assert_cli_error(result, code, *expected_values):
    """Assert that a command exited with status 2 because of an `InputError` with `code`."""
    assert result.exit_code == 2, result.output
    error = result.exception
    while error is not None and not isinstance(error, InputError):
        error = error.__context__
    assert error is not None, f"No InputError caused the exit: {result.output}"
    _assert_error_matches(error, code, expected_values, result.output)


def _assert_error_matches(error, code, expected_values, message):
    assert error.code == code, f"Expected the code {code!r}, got {error.code!r}: {message}"
    for value in expected_values:
        assert str(value) in message, f"{str(value)!r} is not in the message: {message}"
