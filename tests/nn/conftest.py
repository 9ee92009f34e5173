"""Fixtures that write small ViT checkpoints with known PyTorch outputs."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tools.generators.vit_reference import REFERENCE, write_checkpoint


@pytest.fixture(scope="session")
def vit_reference():
    """The checkpoint description and the PyTorch outputs of each reference case."""
    return dict(np.load(REFERENCE))


@pytest.fixture
def save_vit(vit_reference, tmp_path):
    """A function that writes the checkpoint of a reference case and returns its directory."""

    def save_checkpoint(case, config=None, tensors=None):
        """Write `case` with the overrides `config` and `tensors`, where None omits a tensor."""
        description = json.loads(vit_reference[case].item())
        description["files"]["config.json"] |= config or {}
        directory = write_checkpoint(tmp_path / case, description)
        if tensors:
            file = directory / "model.safetensors"
            merged = load_file(file) | tensors
            save_file({name: value for name, value in merged.items() if value is not None}, file)
        return directory

    return save_checkpoint
