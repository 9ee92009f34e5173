"""The embeddings and heatmaps of models with several frozen trunks."""

from pathlib import Path

import jax
import numpy as np

import jbc
from jbc.config.schema import load_config
from jbc.encoders.registry import build_extractor
from jbc.imaging.attribution import (
    FULL_IMAGE_BOX,
    AttributionLayer,
    combine_attribution_layers,
    distribute_logit,
)
from tests.config.resolution_steps import open_trunks

TINY_VIEW = {"trunk": "tiny", "weights": "random", "size": 64, "dtype": "float32"}
BASE_VALUES = {"preprocess.size": 64, "features.families": (), "network.cascade_width": 0}


def test_extractor_pools_every_trunk_according_to_its_options(pixels):
    first_view = {**TINY_VIEW, "pooling": "token,mean", "blocks": "1,2", "flips": 2}
    values = {**BASE_VALUES, "network": first_view, "views": [{**TINY_VIEW, "pooling": "mean"}]}
    config, trunks = open_trunks(load_config().with_values(values), in_colour=True)
    features = build_extractor(config.encoder_options, trunks)(list(pixels))
    assert [name for name in features if "." not in name] == ["view1", "view2"]

    apply_trunk = jax.jit(trunks[0].trunk.build_module().apply)
    outputs = [
        apply_trunk(trunks[0].variables, flip / 255) for flip in (pixels, pixels[:, :, ::-1])
    ]
    vectors = [
        np.hstack([flip.token, *(grid.mean((1, 2)) for grid in flip.grids)]) for flip in outputs
    ]
    np.testing.assert_allclose(features["view1"], np.mean(vectors, axis=0), atol=1e-4)
    np.testing.assert_allclose(features["view2"], vectors[0][:, -16:], atol=1e-4)


def test_heatmap_of_several_trunks_sums_their_class_activation_maps(
    images, pixels, heat_maps, tmp_path
):
    views = [{**TINY_VIEW, "pooling": "mean", "blocks": block} for block in (1, 2)]
    values = {
        **BASE_VALUES,
        "network": views[0],
        "views": views[1:],
        "training.epochs": 0,
        "network.fuzzy": False,
    }
    jbc.train(images, load_config().with_values(values), out=tmp_path / "run")
    model = jbc.load(tmp_path / "run")
    assert len([*Path(tmp_path, "run/model").glob("trunk-*")]) == 1

    (fold,) = model.folds
    image = pixels[:1] / 255
    outputs = [
        jax.jit(loaded.trunk.build_module().apply)(loaded.variables, image)
        for loaded in model.trunks
    ]
    patches = np.concatenate([output.grids[-1][0] for output in outputs], axis=-1)
    kernel = fold.head["variables"]["params"]["scoring"]["dense"]["kernel"][:, 0]
    standardised = (patches - fold.head["scaling"]["mean"]) * fold.head["scaling"]["scale"]
    slope = (kernel[:, 1] - kernel[:, 0]) / fold.head["temperature"]
    patch_logits, total_logit = (
        standardised @ slope,
        standardised.mean((0, 1)).clip(-10, 10) @ slope,
    )
    expected = combine_attribution_layers(
        [AttributionLayer(distribute_logit(total_logit, patch_logits), FULL_IMAGE_BOX)],
        pixels.shape[1:3],
    )
    np.testing.assert_allclose(
        heat_maps(model, pixels[:1])[0], expected, atol=0.02 * patch_logits.std()
    )
