"""As a library, jbc restores the state of its caller's process, and isolates other threads."""

import logging
import os
import pickle
import shutil
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import pandas as pd

import jbc
from jbc.runtime.library_settings import apply_library_settings
from jbc.runtime.threads import map_in_threads

SCRIPT = """
import gc, logging, os, random, signal, sys, warnings
# Importing these first excludes their import side effects from the comparison.
import flax, huggingface_hub, imagecodecs, jax, numpy, optax, orbax.checkpoint
import pandas, PIL.Image, pydicom, scipy.ndimage, scipy.stats, sklearn.metrics, threadpoolctl

def get_process_state():
    logger_names = ["", "jbc", "absl", "pydicom", "tifffile", "imagecodecs", "PIL"]
    return {
        "hooks": (sys.excepthook, sys.unraisablehook, warnings.showwarning),
        "filters": list(warnings.filters),
        "pandas": repr(pandas._config.config._global_config),
        "pillow": PIL.Image.MAX_IMAGE_PIXELS,
        "jax": dict(jax.config.values),
        "numpy": (numpy.geterr(), numpy.get_printoptions()),
        "random": (random.getstate(), repr(numpy.random.get_state())),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)],
        "gc": gc.get_threshold(),
        "threads": {pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
        "logging": [
            (logger.level, logger.propagate, list(logger.handlers), list(logger.filters))
            for logger in map(logging.getLogger, logger_names)
        ],
    }

before = get_process_state()
import jbc
images, dicom_path, run = sys.argv[1:]
values = {"network.trunk": "none", "features.families": "glcm", "selection.optimizer": "none"}
config = jbc.load_config().with_values({**values, "classifier.kind": "knn", "split.folds": 2})
jbc.train(images, config, out=run)
assert len(jbc.load(run).predict([images, dicom_path])) == 49
after = get_process_state()
for key in before:
    assert after[key] == before[key], (key, before[key], after[key])
"""


def call_in_unrelated_thread(function, argument):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, argument).result()


def get_precision(_=None):
    return jax.config.jax_default_matmul_precision


def test_train_load_and_predict_restore_process_state(images, tmp_path):
    from pydicom.data import get_testdata_file

    data = shutil.copytree(images, tmp_path / "data")
    # pandas can store a name that is not UTF-8 only with Python string storage.
    first_image = min(data.rglob("*.png"))
    first_image.rename(first_image.with_name(os.fsdecode(b"caf\xe9.png")))
    arguments = [data, get_testdata_file("MR_small.dcm", download=False), tmp_path / "run"]
    result = subprocess.run([sys.executable, "-c", SCRIPT, *arguments], capture_output=True)
    assert result.returncode == 0, result.stderr.decode(errors="replace")


def test_apply_library_settings_restores_after_last_overlapping_call():
    def get_settings():
        return pd.get_option("mode.string_storage"), list(warnings.filters)

    @apply_library_settings()
    def run_overlapping_call():
        started.set()
        may_finish.wait()

    started, may_finish = threading.Event(), threading.Event()
    thread = threading.Thread(target=run_overlapping_call)
    with pd.option_context("mode.string_storage", "pyarrow"):
        original = get_settings()
        with apply_library_settings():
            during_first_call = get_settings()
            thread.start()
            started.wait()
        during_second_call = get_settings()
        may_finish.set()
        thread.join()
        assert during_second_call == during_first_call != original == get_settings()


def test_public_functions_are_picklable():
    assert pickle.loads(pickle.dumps(jbc.train)) is jbc.train


def test_apply_library_settings_sets_precision_only_for_caller_and_workers():
    with apply_library_settings():
        assert get_precision() == "highest"
        assert list(map_in_threads(get_precision, [0])) == ["highest"]
        assert call_in_unrelated_thread(get_precision, 0) is None
    assert get_precision() is None


def test_apply_library_settings_keeps_configured_precision():
    jax.config.update("jax_default_matmul_precision", "bfloat16")
    try:
        with apply_library_settings():
            assert list(map_in_threads(get_precision, [0])) == ["bfloat16"]
    finally:
        jax.config.update("jax_default_matmul_precision", None)


def test_apply_library_settings_suppresses_pydicom_only_for_caller_and_workers(caplog):
    def emit_diagnostics(message):
        warnings.warn_explicit(message, UserWarning, "valuerep.py", 1, module="pydicom.valuerep")
        logging.getLogger("pydicom.pixels").warning(message)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with apply_library_settings():
            emit_diagnostics("caller")
            list(map_in_threads(emit_diagnostics, ["worker"]))
            call_in_unrelated_thread(emit_diagnostics, "unrelated")
    assert [str(warning.message) for warning in caught] == ["unrelated"]
    assert caplog.messages == ["unrelated"]
