"""Fine-tuning of a ViT from a local checkpoint."""

import shutil

import jax
import numpy as np
import pandas as pd

import jbc
from jbc.nn.trunks import open_trunk


def test_fine_tuned_vit_uses_reduced_rate_and_loads_after_checkpoint_is_deleted(
    save_vit, images, tmp_path
):
    directory = str(save_vit("h-optimus"))
    pretrained = open_trunk(directory, "imagenet", None)
    network = {"trunk": directory, "frozen": False, "side": 28, "cascade_width": 0}
    values = {"network": network, "features.families": [], "training.epochs": 2}
    run_directory = jbc.train(
        images, jbc.load_config().with_values(values), out=tmp_path / "run"
    ).folder
    shutil.rmtree(directory)

    model = jbc.load(run_directory)
    assert model.trunks[0].trunk == pretrained.trunk
    trained = model.folds[0].head["variables"]["params"]["trunk"]
    changes = jax.tree.map(
        lambda new, old: np.abs(new - old).max(), trained, pretrained.variables["params"]
    )
    # One Adam step at the head's learning rate would change a weight by 1e-3.
    assert 0 < min(jax.tree.leaves(changes)) <= max(jax.tree.leaves(changes)) < 1e-4
    expected = pd.read_csv(run_directory / "predictions.csv")
    actual = model.predict([images / path for path in expected["path"]])
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-5)
