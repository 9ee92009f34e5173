import numpy as np
import pandas as pd
import pytest

import jbc
from jbc.classifiers.network_heads import NetworkHead
from jbc.errors import InputError
from tests.assertions import raises_input_error


@pytest.fixture(scope="module")
def config(small_config):
    return small_config.with_values(
        {"tuning.population": 4, "tuning.steps": 3, "selection.steps": 20}
    )


@pytest.fixture(scope="module")
def search_results(table_csv, config, tmp_path_factory):
    return jbc.search(table_csv, config, out=tmp_path_factory.mktemp("search") / "run")


def test_search_selects_and_reports_informative_features(search_results):
    details = search_results.details["search"]
    assert {"f0", "f1", "f2"} <= set(search_results.config.selection.keep) == set(details["chosen"])
    assert min(details["chosen"][name] for name in ("f0", "f1", "f2")) >= 0.6
    assert details["test_auc"]["chosen"]["value"] > details["test_auc"]["random"]["value"]
    assert "Pareto front" in (search_results.folder / "report.html").read_text()


def test_train_with_searched_config_never_tests_searched_patients(search_results, table, tmp_path):
    config = jbc.load_config(search_results.folder / "config.toml")
    config = config.with_values({"seed": 7, "seen.matching_ids": "same"})
    # Renamed patients are matched by row content, and modified rows by patient id.
    for name, data in {
        "a": table.assign(patient="x" + table["patient"]),
        "b": table.assign(f9=0.5),
    }.items():
        data.to_csv(tmp_path / "data.csv", index=False)
        result = jbc.train(tmp_path / "data.csv", config, out=tmp_path / name)
        assert list(result.predictions["id"]) == list(search_results.predictions["id"])
        assert tuple(result.details["folds"][0]["features"]) == config.selection.keep
    with pytest.raises(InputError, match=r"selection\.optimizer"):
        jbc.train(tmp_path / "data.csv", config.with_values({"split.folds": 5}), out=tmp_path / "c")


@pytest.mark.parametrize("target", ["features", "hyperparameters"])
def test_search_is_independent_of_test_rows(
    target, search_results, table, table_csv, config, tmp_path
):
    changed = table.copy()
    changed.loc[search_results.predictions.index, ["f0", "f1", "f5"]] *= -3
    changed.to_csv(tmp_path / "changed.csv", index=False)
    first, second = (
        jbc.search(data, config, target=target, out=tmp_path / data.stem)
        for data in (table_csv, tmp_path / "changed.csv")
    )
    assert first.config == second.config
    assert first.details["search"]["history"] == second.details["search"]["history"]


@pytest.mark.parametrize(
    ("options", "code", "expected_value"),
    [
        ({"target": "feature"}, "unknown_search_target", "'features'"),
        ({"target": "features", "optimizer": "grid"}, "grid_requires_hyperparameters", "--target"),
    ],
)
def test_search_rejects_invalid_target(options, code, expected_value, table_csv):
    with raises_input_error(code, expected_value):
        jbc.search(table_csv, **options)


@pytest.mark.parametrize("optimizer", ["pso", "grid"])
def test_resumed_search_matches_uninterrupted_search(
    optimizer, table_csv, config, tmp_path, monkeypatch
):
    def run_search(name, config=config, **options):
        return jbc.search(
            table_csv,
            config,
            optimizer=optimizer,
            target="hyperparameters",
            out=tmp_path / name,
            **options,
        )

    calls, train_population = [], NetworkHead._train_pack

    def train_or_interrupt(*arguments):
        calls.append(1)
        if len(calls) == interrupted_call:
            raise KeyboardInterrupt
        return train_population(*arguments)

    monkeypatch.setattr(NetworkHead, "_train_pack", train_or_interrupt)
    interrupted_call = 0
    uninterrupted, step_count = run_search("whole"), len(calls)
    values = uninterrupted.details["search"]["values"]
    assert {name: getattr(uninterrupted.config.training, name) for name in values} == values
    interrupted_call = step_count + 3
    with pytest.raises(KeyboardInterrupt):
        run_search("broken")
    with pytest.raises(InputError, match="unfinished"):
        jbc.load(tmp_path / "broken")
    with pytest.raises(InputError, match="another 'seed'"):
        run_search("broken", config.with_values({"seed": 1}), resume=True)
    resumed = run_search("broken", resume=True)
    assert len(calls) == 2 * step_count + 1, "only the interrupted step is repeated"
    assert resumed.config == uninterrupted.config
    pd.testing.assert_frame_equal(resumed.predictions, uninterrupted.predictions)


def test_nested_tuning_improves_poor_hyperparameters(table_csv, config, tmp_path):
    poor_config = config.with_values(
        {"split.folds": 2, "training.l2": 1e4, "training.fuzzy_width": 4}
    )
    untuned = jbc.train(table_csv, poor_config, out=tmp_path / "plain")
    tuned = jbc.train(
        table_csv, poor_config.with_values({"tuning.optimizer": "agwoa"}), out=tmp_path / "tuned"
    )
    for before, after in zip(untuned.details["folds"], tuned.details["folds"], strict=True):
        losses = [
            min(epoch["validation_loss"] for epoch in fold["history"]) for fold in (before, after)
        ]
        assert losses[1] < losses[0]
        np.testing.assert_allclose(after["tuning"]["history"][-1], losses[1], rtol=5e-3)


def test_train_rejects_changed_columns_for_searched_table_without_patients(table, config, tmp_path):
    data = tmp_path / "data.csv"
    table.drop(columns="patient").to_csv(data, index=False)
    selected_config = jbc.search(data, config, out=tmp_path / "found").config
    with pytest.raises(InputError, match=r"columns \(f11\)"):
        jbc.train(
            data, selected_config.with_values({"data.ignore_columns": "f11"}), out=tmp_path / "run"
        )
