"""The manual's example of a stage, saved and registered as the page describes."""

import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import jbc
from jbc.model.stages.registry import STAGES
from tests.assertions import raises_input_error

PAGE = Path(__file__).parents[3] / "docs/architecture.md"


@pytest.fixture
def stage_type(tmp_path, monkeypatch):
    """Import the page's stage from a file, and register it at the position that the page gives."""
    section = PAGE.read_text(encoding="utf-8").partition("## Adding a stage")[2]
    pattern = r"```python\n(.*?)```.*?add `(\w+)` to `STAGES`.*?before `(\w+)`"
    code, class_name, successor_name = re.search(pattern, section, re.DOTALL).groups()
    (tmp_path / "clipping_stage.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    stage_type = getattr(import_module("clipping_stage"), class_name)
    built_in_stages = STAGES.copy()
    STAGES.insert([stage.__name__ for stage in STAGES].index(successor_name), stage_type)
    yield stage_type
    STAGES[:] = built_in_stages


def test_new_stage_is_fitted_saved_loaded_and_applied(stage_type, table, tmp_path):
    values = {"classifier.kind": "lda", "selection.optimizer": "none"}
    results = jbc.train(table, jbc.load_config().with_values(values), out=tmp_path / "run")
    model = jbc.load(results.folder)

    stage = model.folds[0].get_stage(stage_type)
    rows = table[list(model.columns)].to_numpy()
    assert (stage.high < rows.max(0)).all()
    inputs = np.stack([stage.high, stage.high + 1, stage.high - 1])
    at_limit, above_limit, below_limit = model.predict(inputs)["log_odds"]
    assert above_limit == pytest.approx(at_limit, abs=1e-4)
    assert below_limit != pytest.approx(at_limit, abs=0.1)

    STAGES.remove(stage_type)
    with raises_input_error("unregistered_stage", stage_type.name):
        jbc.load(results.folder)


def test_registered_stages_have_unique_names():
    assert len({stage.name for stage in STAGES}) == len(STAGES)
