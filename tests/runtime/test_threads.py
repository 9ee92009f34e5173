import threading
import time
from concurrent.futures import CancelledError

import jax
import pytest

from jbc.runtime.threads import is_worker, map_in_threads, raise_if_cancelled


def test_map_in_threads_preserves_order_and_marks_only_workers():
    results = list(map_in_threads(lambda index: (index, is_worker()), range(50)))
    assert results == [(index, True) for index in range(50)]
    assert not is_worker()


def test_map_in_threads_propagates_device_and_precision():
    def get_settings(_):
        return jax.config.jax_default_device, jax.config.jax_default_matmul_precision

    device = jax.devices()[-1]
    with jax.default_device(device), jax.default_matmul_precision("bfloat16"):
        assert list(map_in_threads(get_settings, [0])) == [(device, "bfloat16")]


def test_map_in_threads_cancels_running_workers_after_error():
    started, cancelled = threading.Event(), threading.Event()

    def process_item(index):
        if index == 0:
            started.wait(60)
            raise ZeroDivisionError
        started.set()
        with pytest.raises(CancelledError):
            for _ in range(6000):
                raise_if_cancelled()
                time.sleep(0.01)
        cancelled.set()

    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(process_item, range(2), min_workers=2))
    assert cancelled.is_set()
    raise_if_cancelled()
