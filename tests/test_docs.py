"""The manual's links resolve, its lists are complete, and its examples run."""

import re
import shlex
import shutil
import tomllib
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jbc
from jbc import swarm
from jbc.cli.main import main
from jbc.config.head_registry import HEADS
from jbc.config.resolution import load_and_summarise
from jbc.config.schema import CONFIG_FIELDS, list_presets
from jbc.data import load
from jbc.data.builtin import write_synthetic_images
from jbc.features import families, feature_names, image_features
from jbc.imaging.preprocess import PreprocessOptions
from jbc.nn.fuzzy import compute_fuzzy_scores, make_rules
from jbc.nn.trunks import TRUNKS
from jbc.swarm import registry
from tools.generators import config_page

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
# Other tests run the examples of these pages: one below, and some in tests/kernels and tests/swarm.
SEPARATELY_TESTED_PAGES = ("architecture.md", "kernels.md", "swarm.md")
SMALL = {
    "network": {"trunk": "cascaded", "weights": "random", "cascade_width": 0},
    "features.families": "glcm",
    "selection": {"population": 4, "steps": 2},
    "training": {"epochs": 0, "inner_folds": 2},
}


def read_text(page):
    return page.read_text(encoding="utf-8")


def extract_code_blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", read_text(page), re.DOTALL))


def extract_commands(page, language="sh"):
    """Return the arguments of each `jbc` command in the shell examples of `page`."""
    lines = re.findall(
        r"^(?:\w+=\S+ |srun )*jbc (.*)", extract_code_blocks(page, language), re.MULTILINE
    )
    return [tuple(shlex.split(line, comments=True)) for line in lines]


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_text(page).lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """Change to a directory with the files that the examples use, and a small default preset."""
    small = jbc.load_config().with_values(SMALL).to_toml()
    (tmp_path / "fs-resnet.toml").write_text(small, encoding="utf-8")
    monkeypatch.setattr("jbc.config.schema._PRESET_DIRECTORY", tmp_path)
    monkeypatch.chdir(tmp_path)
    # Folds of equal size share their compiled programs.
    write_synthetic_images(Path("slides"), patient_count=20, images_per_patient=2, size_px=64)
    write_synthetic_images(Path("new"), patient_count=2, images_per_patient=1, size_px=64, seed=1)
    write_synthetic_images(
        Path("other-lab"), patient_count=4, images_per_patient=2, size_px=64, seed=2
    )
    for patient in list(Path("other-lab").glob("*/*")):
        patient.rename(f"{patient}-outside")


def test_config_page_is_up_to_date():
    page = read_text(DOCS / "config.md")
    assert page == config_page.render_page()
    assert all(f"`{preset}`" in page for preset in list_presets())


def read_package_layers():
    """Return the one-based layer of each package, from the import contract."""
    linter = tomllib.loads(read_text(ROOT / "pyproject.toml"))["tool"]["importlinter"]
    return {
        package.strip(): number
        for number, layer in enumerate(linter["contracts"][0]["layers"], 1)
        for package in layer.split(":")
    }


def test_architecture_table_matches_import_contract():
    rows = re.findall(r"^\| (\d) \| (.*?) \|", read_text(DOCS / "architecture.md"), re.MULTILINE)
    documented_layers = {
        package: int(number)
        for number, packages in rows
        for package in re.findall(r"`(.*?)`", packages)
    }
    assert documented_layers == read_package_layers()


def test_every_page_command_and_function_is_listed():
    for page, names in {
        ROOT / "README.md": [f"(docs/{page.name})" for page in DOCS.glob("*.md")],
        DOCS / "commands.md": [f"| `jbc {name} " for name in main.commands],
        DOCS / "python.md": [f"`jbc.{name}" for name in jbc.__all__],
    }.items():
        assert [name for name in names if name not in read_text(page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_keys_and_options_exist(page):
    text = read_text(page)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        assert not anchor or anchor in extract_anchors(target), (file, anchor)
    assert set(re.findall(r"--set '?([a-z_.0-9]+)=", text)) <= set(CONFIG_FIELDS)
    for command, *arguments in extract_commands(page, "(?:sh|text)"):
        option_names = {name for option in main.commands[command].params for name in option.opts}
        assert {argument for argument in arguments if argument.startswith("--")} <= option_names, (
            command,
            arguments,
        )


def test_fuzzy_scoring_example_matches_layer_output():
    text = read_text(DOCS / "models.md")
    rows = re.findall(r"^\| (?:Benign|Malignant) \| (.*) \|$", text, re.MULTILINE)
    documented_values = np.array([row.replace("−", "-").split("|") for row in rows], float).T
    scores = compute_fuzzy_scores(np.array([-0.5, 0.5]), make_rules(2 * np.eye(2) - 1, 1.0))
    strengths = scores.log_memberships.mean(-1)
    graded_strengths = strengths - (np.arange(2) - scores.grade) ** 2 / 2
    steps = scores.log_memberships[:, 0], strengths, jax.nn.softmax(strengths), graded_strengths
    np.testing.assert_allclose(documented_values, [*steps, scores.probabilities], atol=5e-4)
    assert f"V is {scores.grade:.3f}, " in text
    assert f"malignant is {scores.probabilities[1]:.3f}." in text


def test_architecture_walkthrough_names_existing_code_in_descending_layers():
    steps = re.findall(r"`([\w.]+)`\s+in\s+`(\w+/[\w/]+)\.py`", read_text(DOCS / "architecture.md"))
    steps = [(name, file) for name, file in steps if not file.startswith("jbc/")]
    for name, file in steps:
        attrgetter(name)(import_module("jbc." + file.replace("/", ".")))
    package_layers = read_package_layers()
    layers = [package_layers["jbc." + file.partition("/")[0]] for _, file in steps]
    assert layers == sorted(layers)
    assert set(layers) == {1, 2, 3, 4, 5}


def test_readme_results_table_matches_benchmarks_page():
    (table,) = re.findall(
        r"^\| Trained on .*?\n\n", read_text(ROOT / "README.md"), re.M | re.DOTALL
    )
    assert table in read_text(DOCS / "figures.md")


def test_documented_commands_succeed_in_order(examples, cli, monkeypatch):
    # Each ablation variant compiles separate programs, so only two are run.
    variants = next(
        parameter for parameter in main.commands["ablate"].params if parameter.name == "variants"
    )
    monkeypatch.setattr(variants, "default", "resnet,fuzzy")
    pages = [ROOT / "README.md", DOCS / "first-run.md", DOCS / "commands.md"]
    assert all(map(extract_commands, pages))
    # A command that appears on several pages is run once, since none overwrites its output.
    for arguments in dict.fromkeys(
        arguments for page in pages for arguments in extract_commands(page)
    ):
        result = cli(*arguments)
        assert result.exit_code == 0, (arguments, result.output)
        if "--out" in arguments:
            assert Path(arguments[arguments.index("--out") + 1]).exists(), arguments
        else:
            assert result.stdout, arguments


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if extract_code_blocks(page, "python") and page.name not in SEPARATELY_TESTED_PAGES
    ],
    ids=lambda page: page.name,
)
def test_python_examples_run_and_their_assertions_hold(page, examples):
    code = extract_code_blocks(page, "python")
    assert "\nassert " in code
    exec(code, {})


def test_extension_examples_work_when_registered(images, table, tmp_path, monkeypatch):
    with mock.patch.dict(TRUNKS):
        namespace = {"__name__": "builtins"}
        exec(extract_code_blocks(DOCS / "architecture.md", "python"), namespace)
    key = jax.random.key(0)

    monkeypatch.setitem(registry._CLASSES, "shrinking", namespace["Shrinking"])
    result = swarm.minimize(lambda x: abs(x - 0.3).sum(), [0], [1], key=key, optimizer="shrinking")
    assert result.cost < 1e-3

    family = families.Family(namespace["compute_brightness"], namespace["list_brightness_names"])
    monkeypatch.setitem(families.FAMILIES, "brightness", family)
    options = jbc.load_config().with_values({"features.families": "brightness"}).features
    white = image_features(np.full((1, 8, 8, 3), 255, np.uint8), PreprocessOptions(), options)
    values_by_name = dict(zip(feature_names((8, 8), options), white[0], strict=True))
    assert values_by_name == pytest.approx({"brightness_mean": 1, "brightness_std": 0}, abs=1e-5)

    files = [tmp_path / name for name in ("benign_P1_1.png", "malignant_P2_1.png")]
    for file in files:
        shutil.copy(min(images.glob(f"{file.name.partition('_')[0]}/*/*.png")), file)
    monkeypatch.setattr(
        load, "read_dataset", lambda root, *_: namespace["read_named_images"](root, files)
    )
    dataset, _ = load_and_summarise(tmp_path, jbc.load_config())
    assert dataset.classes == ("benign", "malignant")
    assert list(dataset.cases["patient"]) == ["P1", "P2"]

    monkeypatch.setitem(HEADS, "centroid", namespace["CENTROID"])
    values = {"classifier.kind": "centroid", "selection.optimizer": "none"}
    run = jbc.train(table, jbc.load_config().with_values(values), out=tmp_path / "run")
    centres = jbc.load(run.folder).folds[0].head["estimator"]["centres"]
    assert set(np.argsort(centres[1] - centres[0])[-3:]) == {0, 1, 2}
