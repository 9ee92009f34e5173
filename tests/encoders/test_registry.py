"""The example encoder in docs/architecture.md works when registered as documented."""

import re
import shutil
from importlib import import_module
from pathlib import Path

from PIL import Image

import jbc
from jbc.commands.experiment import Experiment
from jbc.encoders.registry import ENCODERS, build_extractor
from jbc.runtime.library_settings import apply_library_settings

ARCHITECTURE_PAGE = Path(__file__).parents[2] / "docs/architecture.md"


def test_documented_encoder_is_cached_and_used_by_head(images, tmp_path, monkeypatch):
    section = ARCHITECTURE_PAGE.read_text(encoding="utf-8").partition("## Adding an encoder")[2]
    code, registry_entry = re.search(
        r"```python\n(.*?)```.*?add `(.*?)`", section, re.DOTALL
    ).groups()
    (tmp_path / "colour_quantiles.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    module = import_module("colour_quantiles")
    monkeypatch.setitem(ENCODERS, *eval(f"{{{registry_entry}}}", vars(module)).popitem())

    # The classes differ only in brightness, and the model has no other features.
    images = shutil.copytree(images, tmp_path / "images")
    for file in images.glob("malignant/*/*.png"):
        Image.open(file).point(lambda value: value // 2).save(file)
    values = {"network.trunk": "none", "features.families": (), "classifier.kind": "logistic"}
    config = jbc.load_config().with_values(values)
    jbc.train(images, config, out=tmp_path / "run")
    predictions = jbc.load(tmp_path / "run").predict(images)
    assert (
        predictions["predicted"] == predictions["path"].str.extract("(benign|malignant)")[0]
    ).all()

    monkeypatch.setattr(module.ColourQuantiles, "__call__", None)
    experiment = Experiment.prepare(images, config)
    extractor = build_extractor(experiment.config.encoder_options)
    with apply_library_settings():  # The matmul precision is part of the cache key.
        cached = extractor(
            experiment.dataset.image_refs, [*experiment.dataset.cases["fingerprint"]]
        )
    assert cached["colour"].shape == (48, 9)
