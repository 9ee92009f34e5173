"""A model's description is derived from its fitted weights."""

from dataclasses import replace
from pathlib import Path

import pytest

import jbc
from jbc.report.model_description import describe_model

SAVED_RUNS = Path(__file__).parents[1] / "runs/saved/format-2"


@pytest.mark.parametrize("is_trained", [True, False])
def test_describe_model_distinguishes_trained_from_initial_weights(is_trained):
    model = jbc.load(SAVED_RUNS / "ga-cnn")
    folds = tuple(fold.replace_head(fold.head | {"trained": is_trained}) for fold in model.folds)
    overview = describe_model(replace(model, folds=folds))["reads"]
    assert ("trained from scratch" in overview) == is_trained
    assert ("random weights (early stopping" in overview) != is_trained
