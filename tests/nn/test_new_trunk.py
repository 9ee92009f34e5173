"""The example in the section "Adding a trunk" of docs/architecture.md."""

import json
import re
from pathlib import Path
from unittest import mock

import chex
import numpy as np

from jbc.encoders.registry import build_extractor
from jbc.nn.trunks import TRUNKS
from jbc.runs.trunk_store import load_trunks, save_trunks
from tests.config.resolution_steps import open_trunks

ARCHITECTURE_PAGE = Path(__file__).parents[2] / "docs/architecture.md"


@mock.patch.dict(TRUNKS)
def test_documented_custom_trunk_registers_encodes_and_reloads(tmp_path):
    section = ARCHITECTURE_PAGE.read_text(encoding="utf-8").partition("## Adding a trunk")[2]
    example = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[0]
    namespace = {"__name__": "builtins"}
    exec(example, namespace)
    config, trunks = open_trunks(namespace["config"].with_values({"preprocess.size": [32]}), True)
    records = json.loads(json.dumps(save_trunks(tmp_path, trunks)))
    images = list(np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8))
    original, reloaded = (
        build_extractor(config.encoder_options, loaded_trunks).select_encoders(["view1"])(images)[
            "view1"
        ]
        for loaded_trunks in (trunks, load_trunks(tmp_path, {"trunks": records}))
    )
    chex.assert_shape(original, (2, 16))
    assert (original[0] != original[1]).any()
    np.testing.assert_array_equal(reloaded, original)
