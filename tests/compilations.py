"""Count XLA compilations by the name of the compiled function."""

from collections import Counter
from contextlib import contextmanager

import jax


@contextmanager
def count_compilations():
    """Yield a counter of the programs that are compiled or loaded from the persistent cache."""
    program_counts = Counter()

    def record_event(event, duration_seconds, **metadata):
        if event.endswith("backend_compile_duration"):
            program_counts[metadata["fun_name"]] += 1

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield program_counts
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
