"""Resuming interrupted runs. tools/benchmarks/resume.py is the exhaustive version."""

import importlib
import os
import resource
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import jbc
from jbc.commands.experiment import Experiment
from jbc.nn.trunks import TRUNKS, LoadedTrunk
from tests.assertions import raises_input_error
from tools.benchmarks.resume import find_differences


@pytest.fixture(scope="module")
def reference_run(table_csv, small_config, tmp_path_factory):
    return jbc.train(
        table_csv, small_config, out=tmp_path_factory.mktemp("unbroken") / "run"
    ).folder


@contextmanager
def record_snapshots(run):
    """Yield copies of `run`, taken before each rename or removal, to simulate killed processes."""
    copies, lock = [], threading.Lock()

    def take_snapshot():
        copies.append(run.with_name(f"killed-{len(copies)}"))
        # Copy the steps first, since other threads continue, and a step is recorded after its
        # files.
        with suppress(OSError):
            shutil.copytree(run / "unfinished", copies[-1] / "unfinished")
        with suppress(OSError):
            ignore = shutil.ignore_patterns("unfinished")
            shutil.copytree(run, copies[-1], dirs_exist_ok=True, ignore=ignore)

    def wrap_operation(operation):
        def call_after_snapshot(path, *arguments, **keywords):
            if str(run) in str(path):
                with lock:
                    take_snapshot()
            return operation(path, *arguments, **keywords)

        return call_after_snapshot

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "rmdir"):
            patch.setattr(os, name, wrap_operation(getattr(os, name)))
        yield copies


@pytest.mark.parametrize(("command", "stride"), [("train", 1), ("search", 4)])
def test_resume_from_any_snapshot_matches_uninterrupted_run(
    command, stride, table_csv, small_config, tmp_path
):
    def run_command(out):
        return getattr(jbc, command)(table_csv, small_config, out=out, resume=True)

    with record_snapshots(tmp_path / "run") as copies:
        expected = run_command(tmp_path / "run")
    assert any(any(copy.glob("model/.*.partial")) for copy in copies), "Expected a partial file."
    assert not (copies[0] / "unfinished/identity.json").exists()
    assert (copies[-1] / "identity.json").exists()
    for copy in copies[::-stride]:
        assert run_command(copy).summary().replace(copy.name, "run") == expected.summary()
        assert not find_differences(copy, expected.folder)


def test_resume_after_kill_matches_uninterrupted_run(
    reference_run, table_csv, small_config, tmp_path
):
    config, run = tmp_path / "small_config.toml", tmp_path / "run"
    config.write_text(small_config.to_toml())
    arguments = ["train", table_csv, "--config", config, "--out", run]
    with subprocess.Popen([sys.executable, "-m", "jbc", *arguments]) as process:
        while process.poll() is None and not (run / "model").exists():
            time.sleep(0.005)
        process.kill()
    with raises_input_error("unfinished_run", "--resume"):
        jbc.load(run)
    jbc.train(table_csv, small_config, out=run, resume=True)
    assert not find_differences(run, reference_run)


def test_resume_rejects_changed_data_config_or_command(
    reference_run, table, table_csv, small_config, tmp_path
):
    table.assign(f0=table["f0"].shift(fill_value=0)).to_csv(tmp_path / "other.csv", index=False)
    for command, data, config, changed_key in [
        (jbc.train, tmp_path / "other.csv", small_config, "data set"),
        (jbc.train, table_csv, small_config.with_values({"training.l2": 3}), "'training' config"),
        (jbc.search, table_csv, small_config, "command"),
    ]:
        with raises_input_error("run_identity_mismatch", f"another {changed_key}"):
            command(data, config, out=reference_run, resume=True)


def test_run_identity_includes_trunk_weights(table_csv, small_config):
    experiment = Experiment.prepare(table_csv, small_config)
    first, same, other = (
        Experiment(
            experiment.dataset,
            experiment.splits,
            experiment.config,
            (LoadedTrunk(TRUNKS["cascaded"], {"kernel": np.full(3, value)}),),
        )
        for value in (1.0, 1.0, 1.001)
    )
    assert first.get_identity("train") == same.get_identity("train") != other.get_identity("train")


@pytest.mark.parametrize("max_bytes", [100, 900, 5000, 15000])
def test_full_disk_prints_hint_and_leaves_resumable_run(
    max_bytes, reference_run, table_csv, small_config, cli, tmp_path
):
    (tmp_path / "small_config.toml").write_text(small_config.to_toml())
    arguments = ["train", table_csv, "--config", "small_config.toml", "--out", "run", "--resume"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        result = cli(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 2
    assert "File too large: run" in result.stderr
    assert "Traceback" not in result.stderr
    assert ("--out run --resume" in result.stderr) == (max_bytes > 100)
    assert cli(*arguments).exit_code == 0
    assert not find_differences(tmp_path / "run", reference_run)


def test_resumed_ablation_fits_only_unfinished_variants(
    table_csv, small_config, tmp_path, monkeypatch
):
    module, fitted = importlib.import_module("jbc.commands.ablate"), []
    complete_run = module.complete_run

    def interrupt_second_variant(run, *arguments):
        fitted.append(run.path.name)
        if len(fitted) == 2:
            raise KeyboardInterrupt
        complete_run(run, *arguments)

    def run_ablation():
        variants = ["resnet", "fuzzy"]
        return jbc.ablate(
            table_csv, small_config, variants=variants, out=tmp_path / "a", resume=True
        )

    monkeypatch.setattr(module, "complete_run", interrupt_second_variant)
    with pytest.raises(KeyboardInterrupt):
        run_ablation()
    assert run_ablation().equals(run_ablation())
    assert fitted == ["resnet", "fuzzy", "fuzzy"]
