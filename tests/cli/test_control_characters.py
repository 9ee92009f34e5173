"""Control characters in the data must be escaped in terminal output and in charts."""

import json
import unicodedata
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from jbc.cli.main import main
from jbc.report.chart import Axis, Series, render_chart

NAME = "A\x1b]0;title\x07\x9b2J\u202eZ"
ESCAPED_NAME = r"A\x1b]0;title\x07\x9b2J\u202eZ"


def assert_escaped(text):
    assert ESCAPED_NAME in text
    assert {char for char in text if unicodedata.category(char) in ("Cc", "Cf")} <= {"\n"}


@pytest.fixture
def table_path(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(30, 2)), columns=["size", NAME])
    table = table.assign(label=[NAME, "B"] * 15, patient=[f"{NAME}{n}" for n in range(30)])
    table.to_csv(tmp_path / "table.csv", index=False)
    return str(tmp_path / "table.csv")


def test_audit_escapes_names_in_text_and_preserves_them_in_json(table_path):
    assert_escaped(CliRunner().invoke(main, ["audit", table_path], color=True).output)
    setting = f"data.positive={ESCAPED_NAME}"
    result = CliRunner().invoke(main, ["audit", table_path, "--json", "--set", setting])
    assert list(json.loads(result.stdout)["classes"]) == ["B", NAME]


@pytest.mark.parametrize("arguments", [["audit", NAME], ["audit", "data", NAME]])
def test_errors_escape_file_names(arguments):
    result = CliRunner().invoke(main, arguments, color=True)
    assert result.exit_code == 2
    assert_escaped(result.output)


def test_table_on_standard_output_is_escaped(monkeypatch):
    class FakeModel:
        def predict(self, *_, **__):
            return pd.DataFrame({"predicted": [NAME], "é": [1]})

    monkeypatch.setattr("jbc.load", lambda *_, **__: FakeModel())
    result = CliRunner().invoke(main, ["predict", "run", "a.png"], color=True)
    assert result.stdout == f"predicted,é\n{ESCAPED_NAME},1\n"


def test_chart_is_well_formed_xml():
    svg = render_chart(Axis(NAME), Axis("y\0\uffff"), [Series([0, 1], [0, 1], NAME, labels=[NAME])])
    assert_escaped("".join(ElementTree.fromstring(svg).itertext()))
