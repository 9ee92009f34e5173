"""Exit promptly on SIGINT or SIGTERM, with instructions for resuming and without a traceback."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from jbc.runs.resume_hint import format_resume_hint

_CLEANUP_TIMEOUT_SECONDS = 2
_SHOW_CURSOR = "\x1b[?25h"
_STDERR_DESCRIPTOR = 2


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    """Unwind the `with` block on SIGINT or SIGTERM, and exit with status 128 + the signal number.

    Python runs signal handlers only between bytecodes, so compilation or a compiled call delays a
    handler, and unwinding may wait for worker threads. A watchdog thread therefore forces the exit
    after a timeout. A run directory is consistent at every moment, so a forced exit is safe.
    """
    received_signals: list[tuple[int, str]] = []
    exit_lock = threading.Lock()

    def handle_signal(signal_number: int, _: object) -> None:
        received_signals.append((signal_number, format_resume_hint()))
        # Inside a garbage collector callback, SystemExit is unraisable and would be printed.
        sys.unraisablehook = lambda _: None
        raise SystemExit

    def terminate_process() -> None:
        signal_number, hint = received_signals[0]
        with exit_lock:
            with suppress(OSError):
                prefix = f"{_SHOW_CURSOR}\n" if os.isatty(_STDERR_DESCRIPTOR) else ""
                message = f"{prefix}Stopped. {hint}".rstrip() + "\n"
                os.write(_STDERR_DESCRIPTOR, os.fsencode(message))
            os._exit(128 + signal_number)

    def run_watchdog() -> None:
        # The wakeup socket receives the number of every signal that has a Python handler.
        while True:
            signal_number = reader.recv(1)[0]
            if signal.getsignal(signal_number) is handle_signal:
                break
        received_signals.append((signal_number, format_resume_hint()))
        time.sleep(_CLEANUP_TIMEOUT_SECONDS)
        terminate_process()

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())
    threading.Thread(target=run_watchdog, daemon=True).start()
    for termination_signal in (signal.SIGINT, signal.SIGTERM):
        # A shell starts background jobs with SIGINT ignored, so an ignored signal gets no handler.
        if signal.getsignal(termination_signal) is not signal.SIG_IGN:
            signal.signal(termination_signal, handle_signal)
    try:
        yield
    finally:
        if received_signals:
            terminate_process()
