"""Complete runs with clinical covariates (`--with`) and subgroups (`--by`)."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

import jbc
from jbc.serve.app import create_app
from jbc.serve.scorer import Scorer
from tests.assertions import assert_cli_error, raises_input_error


@pytest.fixture(scope="module")
def manifest(images, tmp_path_factory):
    files = sorted(images.rglob("*.png"))
    rows = pd.DataFrame(
        [(str(image_path), *image_path.parts[-3:-1]) for image_path in files],
        columns=["path", "label", "patient"],
    )
    patient_indices = pd.factorize(rows["patient"])[0]
    rows["Age"] = 45 + 9 * (rows["label"] == "malignant") + patient_indices * 5 % 13
    rows["density"] = np.array(["a", "b", "c"])[patient_indices % 3]
    rows.loc[patient_indices == 2, "Age"] = None
    path = tmp_path_factory.mktemp("clinical") / "cases.csv"
    rows.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def run(manifest, small_config):
    config = small_config.with_values({"data.with_columns": "age,density"})
    return jbc.train(manifest, config, out=manifest.parent / "run")


@pytest.fixture(scope="module")
def model(run):
    return jbc.load(run.folder)


def test_image_log_odds_match_run_without_covariates(run, manifest, small_config, tmp_path):
    image_only_run = jbc.train(manifest, small_config, out=tmp_path / "run")
    assert "--with" in " ".join(image_only_run.details["data"]["notes"])
    np.testing.assert_allclose(
        run.predictions["log_odds_images"], image_only_run.predictions["log_odds"], atol=1e-5
    )


def test_clinical_metrics_match_predictions(run):
    rows, comparison = pd.read_csv(run.folder / "predictions.csv"), run.metrics["clinical"]
    is_malignant = rows["label"] == "malignant"
    for source, column in {"columns": "log_odds_columns", "both": "log_odds"}.items():
        assert comparison["auc"][source]["value"] == pytest.approx(
            roc_auc_score(is_malignant, rows[column])
        )
    gain = roc_auc_score(is_malignant, rows["log_odds"]) - roc_auc_score(
        is_malignant, rows["log_odds_images"]
    )
    assert comparison["gain_over"]["images"]["value"] == pytest.approx(gain)
    sizes = {name: section["cases"] for name, section in run.metrics["by"]["density"].items()}
    assert sizes == rows["by_density"].value_counts().to_dict()


def test_predict_reproduces_scores_from_every_covariate_source(run, model, manifest, cli):
    rows = pd.read_csv(manifest).iloc[run.predictions.index].reset_index(drop=True)
    expected = run.predictions["log_odds"].to_numpy()
    rows[::-1].to_csv("new.csv", sep=";", decimal=",", index=False)
    np.testing.assert_allclose(model.predict("new.csv")["log_odds"][::-1], expected, atol=1e-4)
    np.testing.assert_allclose(
        model.predict([*rows["path"]], columns=rows)["log_odds"], expected, atol=1e-4
    )
    first_row = rows.iloc[0]
    result = cli(
        "predict",
        run.folder,
        first_row["path"],
        "--with",
        f"AGE={first_row['Age']},density={first_row['density'].upper()}",
    )
    assert pd.read_csv(io.StringIO(result.stdout))["log_odds"][0] == pytest.approx(
        expected[0], abs=1e-4
    )


def test_missing_age_scores_between_low_and_high_age(model, manifest):
    rows = pd.read_csv(manifest)[:1]
    young, unknown, old = (
        model.predict(rows.assign(Age=age))["log_odds"][0] for age in (45, "", 66)
    )
    assert young < unknown < old


def test_missing_covariates_are_named_in_errors(run, model, manifest, images):
    rows = pd.read_csv(manifest).drop(columns="density")
    with raises_input_error("missing_covariates", "density"):
        model.predict(rows)
    with raises_input_error("missing_covariates", "--with age=VALUE"):
        model.predict(rows["path"][0])
    with raises_input_error("unknown_covariate", "'densty'", "'density'"):
        model.predict(rows, columns={"densty": "a"})
    with raises_input_error("missing_covariates", "density"):
        jbc.evaluate(run.folder, rows)
    with raises_input_error("clinical_columns_require_table", "density"):
        jbc.evaluate(run.folder, images)


@pytest.mark.parametrize("name", ["Label", "patient", "path"])
def test_train_rejects_reserved_column_as_covariate(manifest, cli, name):
    assert_cli_error(cli("train", manifest, "--with", name), "reserved_covariate", "--with")


def test_evaluate_and_calibrate_accept_feature_table_with_covariates(table, small_config, tmp_path):
    patient_indices = pd.factorize(table["patient"])[0]
    rows = table.assign(
        age=50 + 8 * (patient_indices % 2) + patient_indices * 7 % 11,
        scanner=np.array(["x", "y", "z"])[patient_indices % 3],
    )
    internal_rows, external_rows = rows[patient_indices < 24], rows[patient_indices >= 24]
    run = jbc.train(
        internal_rows, small_config.with_values({"data.with_columns": "age"}), out=tmp_path / "run"
    )
    model = jbc.load(run.folder)
    assert "age" not in model.columns
    results = jbc.evaluate(
        run.folder,
        external_rows,
        out=tmp_path / "external",
        settings={"data.by_columns": "scanner"},
        noise=[0.1],
    )
    assert [*results.metrics["by"]["scanner"]] == ["x", "y", "z"]
    np.testing.assert_allclose(
        results.predictions["log_odds"], model.predict(external_rows)["log_odds"]
    )
    adapted = jbc.calibrate(run.folder, external_rows, out=tmp_path / "adapted")
    assert jbc.load(adapted.folder).clinical == model.clinical


def test_calibrate_removes_site_shift_from_source_log_odds(table, small_config, tmp_path):
    patient_indices = pd.factorize(table["patient"])[0]
    ages = 50 + 8 * (table["label"] == "malignant") + patient_indices * 7 % 13
    is_internal = patient_indices < 20
    rows = table.assign(age=ages + 5 * ~is_internal)
    config = small_config.with_values({"data.with_columns": "age"})
    run = jbc.train(rows[is_internal], config, out=tmp_path / "run")
    external_rows = rows[~is_internal]
    adapted = jbc.calibrate(run.folder, external_rows, out=tmp_path / "adapted")
    before, after = (jbc.load(results.folder).predict(external_rows) for results in (run, adapted))
    labels = external_rows["label"].to_numpy() == "malignant"
    for column in ("log_odds_images", "log_odds_columns"):
        assert np.corrcoef(before[column], after[column])[0, 1] == pytest.approx(1)
        assert log_loss(labels, expit(after[column])) < log_loss(labels, expit(before[column]))


def test_feature_search_supports_covariates_with_three_classes(table, small_config, tmp_path):
    patient_indices = pd.factorize(table["patient"])[0]
    rows = table.assign(age=50 + 9 * (patient_indices % 2) + patient_indices * 7 % 11)
    rows["label"] = rows["label"].mask(patient_indices % 4 == 0, "normal")
    results = jbc.search(
        rows, small_config.with_values({"data.with_columns": "age"}), out=tmp_path / "run"
    )
    assert results.metrics["clinical"]["auc"]["columns"]["value"] > 0.8
    assert results.metrics["clinical"]["auc"]["both"]["value"] == pytest.approx(
        results.metrics["classes"]["malignant"]["auc"]["value"]
    )


def test_estimator_reads_covariates_from_data_frame(manifest, small_config):
    rows = pd.read_csv(manifest)
    estimator = jbc.ImageClassifier(small_config, {"data.with_columns": "age"})
    estimator.fit(rows[["Age", "path"]], rows["label"], rows["patient"])
    young, old = estimator.decision_function(
        pd.DataFrame({"path": rows["path"][0], "age": [45, 66]})
    )
    assert young < old
    with raises_input_error("invalid_sample_columns", "age"):
        estimator.predict(rows["path"])


def test_report_compares_sources_and_subgroups(run):
    html = (run.folder / "report.html").read_text()
    assert f"{run.metrics['clinical']['gain_over']['columns']['value']:+.3f}" in html
    assert "age, density" in html
    assert f"{run.metrics['clinical']['auc']['columns']['value']:.3f}" in run.summary()


def test_server_reads_covariates_from_query(run, model, manifest):
    app = create_app(Scorer(model, "hash"), io.BytesIO())
    client = TestClient(app, base_url="http://127.0.0.1:8000")
    file = pd.read_csv(manifest)["path"][0]

    def post_image(query):
        return client.post(f"/predict?heat_map=false&{query}", content=Path(file).read_bytes())

    (result,) = post_image("Age=>60&with.density=e").json()["results"]
    expected = model.predict(file, columns={"age": 60, "density": None})["log_odds"][0]
    assert result["log_odds"] == pytest.approx(expected, abs=1e-4)
    assert result["missing_columns"] == ["density"]
    assert "?density=VALUE" in post_image("age=").json()["detail"]
    assert "elderly" in post_image("age=elderly&density=a").json()["detail"]
    assert '<select name="with.density">' in client.get("/").text
    token = "a-token-for-these-tests"
    app = create_app(Scorer(model, "hash"), io.BytesIO(), token)
    protected_client = TestClient(app, base_url="http://127.0.0.1:8000")
    assert "density" not in protected_client.get("/").text
    assert "density" in protected_client.get("/", headers={"Authorization": f"Bearer {token}"}).text
