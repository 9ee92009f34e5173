"""Training resumes from the epoch at which it was interrupted, and stops if it diverges."""

import shutil

import jax
import numpy as np
import pytest

from jbc.classifiers import network_heads, training_checkpoints
from jbc.classifiers.cases import Cases, InnerFolds
from jbc.classifiers.scaling import Scaling
from jbc.classifiers.training import Training
from jbc.config.classifier import ClassifierOptions
from jbc.config.network import NetworkOptions
from jbc.config.training import TrainingOptions
from jbc.encoders.feature_set import FeatureSet
from jbc.runtime.step_store import NULL_STEP_STORE, StepCheckpointStore
from tests.assertions import raises_input_error

ROWS = np.arange(32)
FEATURES = FeatureSet.from_table(
    np.random.default_rng(0).normal(0.5 * (ROWS % 2)[:, None], size=(32, 6)).astype(np.float32)
)
FOLDS = InnerFolds(
    Cases(FEATURES, ROWS[:, None] % 2, ROWS, ROWS, 2),
    Scaling.fit(FEATURES),
    (ROWS < 24)[None],
    np.ones((1, 6), bool),
    1,
    jax.random.key(0),
)


def build_mlp_head(**options):
    """Return an MLP head, which has a trained trunk's warm-up but compiles much faster."""
    training = TrainingOptions(**{"epochs": 8, "warmup_epochs": 3, "batch_size": 8, **options})
    return network_heads.MlpHead(ClassifierOptions(hidden=8), NetworkOptions(), training, 1, None)


@pytest.mark.parametrize("refit", [False, True])
def test_fit_resumes_from_any_epoch_with_identical_weights(refit, tmp_path, monkeypatch):
    head = build_mlp_head(refit=refit, learning_rate=0.03, patience=2)
    expected_state, _, report = head.fit(FOLDS, NULL_STEP_STORE)
    assert report["epoch"] < report["history"][-1]["epoch"], "the best epoch must precede the last"

    snapshots, train_epoch, live_directory = [], Training._train_epoch, tmp_path / "live"

    def copy_and_train(*arguments):
        snapshots.append(shutil.copytree(live_directory, tmp_path / str(len(snapshots))))
        return train_epoch(*arguments)

    live_directory.mkdir()
    monkeypatch.setattr(training_checkpoints, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(Training, "_train_epoch", copy_and_train)
    head.fit(FOLDS, StepCheckpointStore(live_directory))
    epoch_calls = []
    monkeypatch.setattr(
        Training, "_train_epoch", lambda *args: epoch_calls.append(1) or train_epoch(*args)
    )
    for completed_count, snapshot in enumerate(snapshots):
        epoch_calls.clear()
        resumed_state, _, resumed_report = head.fit(FOLDS, StepCheckpointStore(snapshot))
        assert resumed_report == report
        jax.tree.map(np.testing.assert_array_equal, resumed_state, expected_state)
        assert len(epoch_calls) <= len(snapshots) - completed_count + refit


def test_checkpointer_restores_only_the_latest_complete_step(tmp_path, monkeypatch):
    monkeypatch.setattr(training_checkpoints, "SAVE_INTERVAL_SECONDS", 0)
    step_store, rng = StepCheckpointStore(tmp_path), np.random.default_rng(0)
    checkpointer = training_checkpoints.TrainingCheckpointer(step_store, "refit")
    for epoch in (1, 2):
        checkpointer.save(epoch, {"weights": np.full(3, epoch)}, rng)
    directory = step_store.get_checkpoint_path("refit")
    assert [path.name for path in directory.iterdir()] == ["2"]

    # A process that is killed while saving leaves this temporary directory.
    (directory / "3.orbax-checkpoint-tmp").mkdir()
    checkpointer = training_checkpoints.TrainingCheckpointer(step_store, "refit")
    epoch_count, state = checkpointer.resume({"weights": np.zeros(3)}, rng)
    assert (epoch_count, state["weights"].tolist()) == (2, [2, 2, 2])
    checkpointer.save(3, state, rng)
    assert [path.name for path in directory.iterdir()] == ["3"]


def test_nan_loss_raises_error_after_one_epoch(monkeypatch):
    epoch_calls, train_epoch = [], Training._train_epoch
    monkeypatch.setattr(
        Training, "_train_epoch", lambda *args: epoch_calls.append(1) or train_epoch(*args)
    )
    with raises_input_error("training_diverged", "training.learning_rate"):
        build_mlp_head(learning_rate=1e30).fit(FOLDS, NULL_STEP_STORE)
    assert len(epoch_calls) == 1


@pytest.mark.parametrize(("learning_rate", "warning_count"), [(0.03, 0), (1e3, 1)])
def test_diverging_loss_emits_warning(learning_rate, warning_count, monkeypatch):
    warnings = []
    monkeypatch.setattr(network_heads.log, "warning", lambda *args: warnings.append(args))
    build_mlp_head(learning_rate=learning_rate).fit(FOLDS, NULL_STEP_STORE)
    assert len(warnings) == warning_count


def test_diverging_refit_raises_error():
    with raises_input_error("non_finite_weights", "training.learning_rate"):
        build_mlp_head(refit=True, learning_rate=1e30).refit({}, 3, FOLDS, NULL_STEP_STORE)
