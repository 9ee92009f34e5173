"""A stage's fields are saved and restored from their type annotations alone."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest

from jbc.model.branch import BranchState
from jbc.model.branch_scores import RESIDUAL
from jbc.model.fold import FoldModel
from jbc.model.stages.base import ScoreStage
from jbc.model.stages.registry import STAGES
from jbc.runs import serialization
from jbc.runs.model_store import load_fold, save_fold


class Bounds(NamedTuple):
    low: float
    high: np.ndarray


@dataclass(frozen=True)
class StatelessStage(ScoreStage):
    name = "stateless"

    @classmethod
    def fit(cls, scores, context):
        raise NotImplementedError


@dataclass(frozen=True)
class StatefulStage(StatelessStage):
    name = "stateful"

    count: int
    is_active: bool
    empty_array: np.ndarray
    bounds: Mapping[str, Bounds]
    empty_mapping: Mapping[str, float]
    present: Bounds | None
    absent: Bounds | None
    parameters: dict[str, Any]


@dataclass(frozen=True)
class TextStage(StatelessStage):
    text: str


def build_fold(*score_stages):
    return FoldModel((), {RESIDUAL: BranchState((), {"kernel": np.eye(2)})}, score_stages)


def test_fold_round_trips_with_field_types_and_stage_order(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "STAGES", [*STAGES, StatefulStage, StatelessStage])
    bounds, parameters = Bounds(0.5, np.ones(2)), {"layer": {"bias": np.arange(3)}}
    stage = StatefulStage(3, True, np.zeros((4, 0)), {"a.b": bounds}, {}, bounds, None, parameters)
    fold = build_fold(StatelessStage(), stage)
    save_fold(tmp_path, 1, fold)
    loaded = load_fold(tmp_path, 1)
    np.testing.assert_equal(asdict(loaded), asdict(fold))
    assert [type(stage) for stage in loaded.score_stages] == [StatelessStage, StatefulStage]
    stage = loaded.score_stages[1]
    assert (type(stage.count), type(stage.present), type(stage.parameters)) == (int, Bounds, dict)


def test_save_fold_rejects_unsupported_field_type(tmp_path):
    with pytest.raises(TypeError, match="str"):
        save_fold(tmp_path, 1, build_fold(TextStage("text")))
