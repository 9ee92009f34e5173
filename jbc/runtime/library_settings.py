"""Settings of third-party libraries that apply for the duration of a call to jbc.

JAX's matmul precision and the suppression of decoder warnings and logs affect only the calling
thread and the workers of `map_in_threads`. pandas has no thread-local options, so the pandas string
storage option is set for the whole process until the last concurrent call returns.
"""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import cast

from jbc.errors import escape_control_characters

# Pairs of patterns for a warning's message and module.
_SUPPRESSED_WARNINGS = (
    # pydicom's warnings quote invalid header values, which may identify a patient.
    ("", "pydicom"),
    # jbc enforces a lower limit on the pixel count than the one that Pillow warns about.
    ("Image size .* exceeds limit", "PIL"),
)
# These loggers quote header values, or omit the file name. jbc reports the same failures as
# `InputError`.
_SUPPRESSED_LOGGERS = ("pydicom", "tifffile", "imagecodecs")

_is_inside_call = ContextVar("is_inside_call", default=False)
_lock = threading.Lock()
_cleanup = ExitStack()
_active_call_count = 0


class _CallScopedCategory(type):
    """The metaclass of a warning category that matches every warning inside a call to jbc."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_inside_call.get()


class _CallScopedWarning(Warning, metaclass=_CallScopedCategory):
    """A warning category that restricts a filter to calls to jbc, since filters are global."""


class _CallScopedLogHandler(logging.Handler):
    """A log handler that drops records during a call to jbc.

    All other records are forwarded to the root logger.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if not _is_inside_call.get():
            logging.root.handle(record)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


@contextmanager
def apply_library_settings() -> Iterator[None]:
    """Apply jbc's JAX, pandas, warning and log settings in a `with` block or decorated function.

    Calls may be nested, and may overlap between threads. A matmul precision that the caller has
    configured takes precedence.
    """
    import jax

    # By default a GPU rounds float32 operands to 10 bits, which changes the selected features.
    precision = jax.default_matmul_precision.value or "highest"
    token = _is_inside_call.set(True)
    try:
        with _acquire_shared_settings(), jax.default_matmul_precision(precision):
            yield
    finally:
        _is_inside_call.reset(token)


@contextmanager
def _acquire_shared_settings() -> Iterator[None]:
    """Apply the process-wide settings while at least one call to jbc is active.

    The first call installs the settings, and the last call to exit removes the settings.
    """
    global _active_call_count
    with _lock:
        if not _active_call_count:
            _use_python_string_storage(_cleanup)
            _install_warning_filters(_cleanup)
            _install_log_handlers(_cleanup)
        _active_call_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_call_count -= 1
            if not _active_call_count:
                _cleanup.close()


def _use_python_string_storage(cleanup: ExitStack) -> None:
    """Prevent pandas from storing strings in pyarrow, which the tfds extra installs.

    pyarrow cannot represent a file name that is not UTF-8, and uses another regex dialect.
    """
    import pandas as pd

    cleanup.enter_context(pd.option_context("mode.string_storage", "python"))


def _install_warning_filters(cleanup: ExitStack) -> None:
    # `catch_warnings` would also discard the filters that other threads add in the meantime.
    for message, module in _SUPPRESSED_WARNINGS:
        warnings.filterwarnings("ignore", message, _CallScopedWarning, module)
    cleanup.callback(_remove_warning_filters)


def _remove_warning_filters() -> None:
    for entry in list(warnings.filters):
        _, _, category, _, _ = entry
        if category is _CallScopedWarning:
            with suppress(ValueError):
                cast(list, warnings.filters).remove(entry)


def _install_log_handlers(cleanup: ExitStack) -> None:
    for name in _SUPPRESSED_LOGGERS:
        logger = logging.getLogger(name)
        handler = _CallScopedLogHandler() if logger.propagate else logging.NullHandler()
        cleanup.callback(setattr, logger, "propagate", logger.propagate)
        logger.propagate = False
        logger.addHandler(handler)
        cleanup.callback(logger.removeHandler, handler)
    # Orbax logs through absl, which adds a permanent handler to a root logger that has none.
    if not logging.root.handlers:
        fallback_handler = logging.StreamHandler()
        fallback_handler.setLevel(logging.WARNING)
        fallback_handler.setFormatter(_EscapingFormatter())
        logging.root.addHandler(fallback_handler)
        cleanup.callback(logging.root.removeHandler, fallback_handler)
