"""The report and the files in `paper/` agree with the run's predictions."""

import html
import re

import numpy as np
import pandas as pd
import pytest

import jbc

SPECIAL_CLASS_NAME = "=50% & <b>_{x}"


@pytest.fixture(scope="module")
def config(small_config):
    return small_config.with_values(
        {"classifier.kind": "lda", "selection.keep": ["f0", "f1", "f7"]}
    )


@pytest.fixture(scope="module")
def multiclass_run(table, config, tmp_path_factory):
    data = table.assign(label=table["label"].mask(table["patient"] < "p10", SPECIAL_CLASS_NAME))
    overrides = {"split.folds": 2, "data.positive": "malignant"}
    directory = tmp_path_factory.mktemp("runs") / "my-run"
    return jbc.train(data, config.with_values(overrides), out=directory)


def read_report_text(results):
    """Return the body of the report as plain text, without the config."""
    body = (results.folder / "report.html").read_text().partition("</head>")[2]
    return " ".join(html.unescape(re.sub(r"(?s)<pre>.*</pre>|<[^>]*>", " ", body)).split())


def test_report_names_run_and_model_and_orders_sections(multiclass_run):
    text = read_report_text(multiclass_run)
    assert re.match(r"my-run Report of jbc train, \d{4}-\d\d-\d\d", text)
    page = (multiclass_run.folder / "report.html").read_text()
    assert re.findall(r"<h2[^>]*>(.*)</h2>", page) == [
        "1. Model",
        "2. Performance",
        "3. External validity",
        "4. Confounders and controls",
        "Methods",
        "Appendix",
    ]
    assert text.index("Sensitivity") < text.index("Referred") < text.index("1. Model")
    assert "a linear discriminant. It uses 3 of 12 columns" in text
    assert "f0, f1, f7." in text
    assert not re.search(r"\b(cases?|images?|nan)\b", text, re.IGNORECASE)


def test_results_table_matches_predictions_for_each_class(multiclass_run):
    table = pd.read_csv(multiclass_run.folder / "paper/table.csv")
    rows, predictions = table[table["unit"] == "rows"], multiclass_run.predictions
    assert rows["in_class"].sum() == rows["tested"].max() == len(predictions)
    text = read_report_text(multiclass_run)
    for name, row in zip(multiclass_run.classes, rows.to_dict("records"), strict=True):
        is_member, is_predicted = predictions["label"] == name, predictions["predicted"] == name
        sensitivity = is_predicted[is_member].mean()
        assert row["class"] == name.replace("=", "'=")
        assert row["sensitivity"] == pytest.approx(sensitivity, abs=1e-4)
        assert row["ppv"] == pytest.approx(is_member[is_predicted].mean(), abs=1e-4)
        assert f"{name} {is_member.sum()} of 120 rows {sensitivity:.3f}" in text


def test_class_names_are_escaped_in_latex_and_svg(multiclass_run):
    directory = multiclass_run.folder
    latex = (directory / "paper/table.tex").read_text()
    assert r"=50\% \& \textless{}b\textgreater{}\_\{x\} & 30 of 120" in latex
    rows = [line for line in latex.splitlines() if line.endswith(r"\\")]
    assert {len(re.findall(r"(?<!\\)&", row)) for row in rows} == {6}
    assert html.escape(SPECIAL_CLASS_NAME) in (directory / "figures/roc.svg").read_text()
    methods = (directory / "paper/methods.txt").read_text()
    assert f"30 {SPECIAL_CLASS_NAME}" in methods
    assert "40 patients were partitioned into 2 folds" in methods


def test_reported_decision_rule_reproduces_predictions_and_referrals(table, config, tmp_path):
    results = jbc.train(table, config.with_values({"decision.referral": 0.4}), out=tmp_path / "run")
    text, cases = read_report_text(results), results.predictions.query("not unfamiliar")
    threshold = float(re.search(r"malignant if the score is at least ([\d.]+),", text)[1])
    low, high = map(float, re.search(r"a score between (\S+) and (\S+)\. ", text).groups())
    expected_classes = np.where(cases["score"] >= threshold, "malignant", "benign")
    assert cases["predicted"].tolist() == expected_classes.tolist()
    assert 0 < cases["refer"].sum() < len(cases)
    assert cases["refer"].tolist() == cases["score"].between(low, high).tolist()
