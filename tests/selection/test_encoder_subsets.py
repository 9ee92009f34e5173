"""Selection of a subset of encoders, on synthetic logits."""

import jax
import numpy as np
import pytest

from jbc.selection.encoder_subsets import ValidationSet, select_subset


@pytest.mark.parametrize("optimizer", ["agwoa", "random"])
def test_select_subset_keeps_informative_encoders_and_drops_redundant_ones(optimizer):
    rng, labels = np.random.default_rng(0), np.arange(400) % 2

    def build_validation_set(scores):
        logits = {name: np.outer(values, [-1, 1]) for name, values in scores.items()}
        return ValidationSet(logits, labels, np.full(400, 1 / 400), np.arange(400) // 4)

    first, complementary, robust = 2 * labels - 1 + rng.normal(size=(3, 400))
    residual_scores = {
        "first": first,
        "complementary": complementary,
        "noise": rng.normal(size=400),
    }
    validation_sets = [
        build_validation_set(residual_scores),
        build_validation_set({"robust": robust, "duplicate": robust}),
    ]
    seconds = {"first": 1, "complementary": 2, "noise": 0.1, "robust": 1, "duplicate": 8}
    details = select_subset(
        validation_sets, seconds, ["first", "robust"], optimizer, jax.random.key(0)
    )
    candidates = details["recipes"]
    assert candidates[0]["encoders"] == ["first", "robust"]
    assert candidates[details["recipe"] - 1]["encoders"] == ["first", "complementary", "robust"]
    assert not any("duplicate" in candidate["encoders"] for candidate in candidates)
    assert details["start"]["seconds"] == pytest.approx(12.1)
