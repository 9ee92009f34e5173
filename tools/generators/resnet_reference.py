"""Store PyTorch's outputs in tests/nn/resnet_reference.npz, so that the tests need no PyTorch.

    python -m tools.generators.resnet_reference

The tests regenerate the same images and weights with the two seeded functions below.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

REFERENCE = Path(__file__).parents[2] / "tests/nn/resnet_reference.npz"


def generate_images() -> np.ndarray:
    """Return two NHWC images whose feature maps have odd and even sizes, to test padding."""
    return np.random.RandomState(0).standard_normal((2, 70, 57, 3)).astype(np.float32)


def generate_weights(shapes: Mapping[str, Sequence[int]]) -> dict[str, np.ndarray]:
    """Return random non-zero weights of `shapes`, from the version-stable `RandomState`."""
    generator = np.random.RandomState(1)
    weights = {}
    for name, shape in shapes.items():
        values = generator.random_sample(shape).astype(np.float32) - np.float32(0.5)
        if len(shape) > 1:
            values *= math.sqrt(12 / math.prod(shape[1:]))
        elif name.endswith(("weight", "running_var")):
            values += 1
        weights[name] = np.asarray(values)
    return weights


def main() -> None:
    import torch

    from tools.benchmarks.peers.resnet import TorchResNet, load_pretrained

    stored = {}
    models = {"imagenet18": load_pretrained(18)}
    for depth in (18, 50):
        model = models[f"synthetic{depth}"] = TorchResNet(depth).eval()
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        model.load_state_dict({k: torch.tensor(v) for k, v in generate_weights(shapes).items()})
        stored[f"shapes{depth}"] = np.array(json.dumps(shapes).encode())
    with torch.inference_mode():
        for name, model in models.items():
            stages = model(torch.from_numpy(generate_images()).permute(0, 3, 1, 2))
            stored[f"{name}_logits"] = model.fc(stages[-1].mean(dim=(2, 3))).numpy()
            for number, maps in enumerate(stages):
                stored[f"{name}_stage{number}"] = maps.mean(dim=1).numpy()
    np.savez_compressed(REFERENCE, allow_pickle=False, **stored)


if __name__ == "__main__":
    main()
