"""The token encoder supports convolutional trunks and transformers."""

import pytest

from jbc.config.schema import load_config
from jbc.encoders.tokens import build_token_encoder
from jbc.nn.trunks import TRUNKS, LoadedTrunk


def build_trunk(name):
    config = load_config("segment").with_values({"masks.size": (56, 56)})
    loaded = LoadedTrunk(TRUNKS[name], {}, "random")
    return build_token_encoder(config.encoder_options, loaded).trunk.trunk


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_build_token_encoder_leaves_resnet_unchanged(name):
    assert build_trunk(name) == TRUNKS[name]


def test_build_token_encoder_selects_middle_and_last_transformer_blocks():
    assert build_trunk("dinov2-small").blocks == (6, 12)
