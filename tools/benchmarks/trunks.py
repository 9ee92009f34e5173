"""Time the trunks against PyTorch and OpenVINO, in float32 and in bfloat16.

    python -m tools.benchmarks.trunks [vit] [resnet] [fine-tuning] [--size 460 700]

A frozen trunk is timed from uint8 pixels to mean-pooled embeddings. All implementations share one
process, and therefore its allocator settings. Each peer uses the fastest of several batch sizes and
thread counts. PyTorch uses channels-last layout, folded batch normalization and fused attention.
"""

# ruff: noqa: E402
import argparse
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jbc

jbc.tune_process()
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import jax
import numpy as np
import openvino
import torch
from torch.fx.experimental.optimization import fuse

from jbc.classifiers import steps
from jbc.classifiers.network import Batch, Network
from jbc.classifiers.training import stack_hyperparameters
from jbc.nn.trunks import TRUNKS, load_trunk, open_trunk
from jbc.nn.trunks.base import IMAGENET_MEAN, IMAGENET_STD
from tools.benchmarks.peers.resnet import load_pretrained
from tools.benchmarks.timing import format_table, time_jobs

CORE_COUNT = len(os.sched_getaffinity(0))
OPENVINO_DTYPES = {"float32": "f32", "bfloat16": "bf16"}
IMPLEMENTATIONS = [
    f"{implementation} {dtype}"
    for implementation in ("jbc", "PyTorch", "OpenVINO")
    for dtype in OPENVINO_DTYPES
]
Job = Callable[[], object]


def normalize_pixels(pixels: torch.Tensor) -> torch.Tensor:
    images = (pixels / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    return images.permute(0, 3, 1, 2)


class PooledTrunk(torch.nn.Module):
    """A frozen PyTorch trunk followed by mean pooling, which OpenVINO also converts."""

    def __init__(self, name: str, dtype: str) -> None:
        super().__init__()
        self.dtype, self.residual = getattr(torch, dtype), name == "resnet18"
        if self.residual:
            self.model = fuse(load_pretrained(18)).to(self.dtype, memory_format=torch.channels_last)
        else:
            from transformers import AutoModel

            repository = TRUNKS[name].published_weights.removeprefix("hf:")
            self.model = AutoModel.from_pretrained(repository, attn_implementation="sdpa")
            self.model.to(self.dtype)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        outputs = self.model(normalize_pixels(pixels).to(self.dtype))
        if self.residual:
            return torch.cat([maps.mean(dim=(2, 3)) for maps in outputs], dim=1).float()
        return outputs.last_hidden_state[:, 1:].mean(dim=1).float()


def pool_mean(grid: jax.Array, level: int) -> jax.Array:
    return grid.mean((1, 2))


def build_jbc_inference(name: str, pixels: np.ndarray, dtype: str) -> Job:
    loaded = open_trunk(name, "imagenet", jax.random.key(0))
    run = loaded.trunk.build_inference_function(loaded.variables, dtype=dtype, summarise=pool_mean)
    return lambda: np.hstack(run(pixels).grids)


def run_in_threads(pool: Callable, pixels: np.ndarray, batch: int, thread_count: int) -> np.ndarray:
    with ThreadPoolExecutor(thread_count) as executor:
        return np.vstack([*executor.map(pool, np.split(pixels, len(pixels) // batch))])


def build_torch_inference(
    model: PooledTrunk, pixels: np.ndarray, batch: int, thread_count: int
) -> Job:
    @torch.inference_mode()
    def pool(pixels: np.ndarray) -> np.ndarray:
        torch.set_num_threads(CORE_COUNT // thread_count)
        return model(torch.from_numpy(pixels)).numpy()

    return partial(run_in_threads, pool, pixels, batch, thread_count)


def build_openvino_inference(
    model: openvino.Model, dtype: str, pixels: np.ndarray, batch: int, streams: int
) -> Job:
    model = model.clone()
    model.reshape([batch, *pixels.shape[1:]])
    settings = {"INFERENCE_PRECISION_HINT": OPENVINO_DTYPES[dtype], "NUM_STREAMS": str(streams)}
    queue = openvino.AsyncInferQueue(openvino.compile_model(model, "CPU", settings))
    outputs_by_row = {}
    queue.set_callback(
        lambda request, row: outputs_by_row.update({row: request.get_output_tensor().data.copy()})
    )

    def run() -> np.ndarray:
        for row in range(0, len(pixels), batch):
            queue.start_async([pixels[row : row + batch]], row)
        queue.wait_all()
        return np.vstack([outputs_by_row[row] for row in sorted(outputs_by_row)])

    return run


def build_frozen_jobs(name: str, pixels: np.ndarray, clock: Callable[[], float]) -> dict[str, Job]:
    """Build every implementation's job for the trunk `name`, and print their numerical errors."""
    settings_grid = sorted(
        {(batch, thread_count) for batch in (1, 4) for thread_count in (1, CORE_COUNT)}
    )
    models = {dtype: PooledTrunk(name, dtype).eval() for dtype in OPENVINO_DTYPES}
    converted = openvino.convert_model(
        models["float32"], example_input=torch.from_numpy(pixels[:1])
    )

    def select_fastest(build: Callable[..., Job]) -> Job:
        candidates = {
            setting: build(pixels[: 4 * CORE_COUNT], *setting) for setting in settings_grid
        }
        seconds = time_jobs(candidates, seconds=0, rounds=1, clock=clock)
        return build(pixels, *min(seconds, key=seconds.__getitem__))

    jobs = {}
    for dtype, model in models.items():
        jobs[f"jbc {dtype}"] = build_jbc_inference(name, pixels, dtype)
        jobs[f"PyTorch {dtype}"] = select_fastest(partial(build_torch_inference, model))
        jobs[f"OpenVINO {dtype}"] = select_fastest(
            partial(build_openvino_inference, converted, dtype)
        )
    expected = jobs["PyTorch float32"]()
    errors = {
        implementation: np.abs(job() - expected).max() / expected.max()
        for implementation, job in jobs.items()
    }
    listing = ", ".join(
        f"{implementation} {error:.0e}" for implementation, error in errors.items() if error
    )
    print(f"{name} differs from PyTorch float32, relative to the largest value: {listing}.")
    return jobs


def build_jbc_step(pixels: np.ndarray) -> Job:
    values = {"network.trunk": "resnet18", "network.cascade_width": 0}
    config = jbc.load_config("fs-resnet-paper").with_values(values)
    key, count = jax.random.key(0), len(pixels)
    network = Network(config.network, 2, trunk=TRUNKS["resnet18"])
    batch = Batch(np.zeros((count, 0), "f"), pixels)
    weights = load_trunk("resnet18", "imagenet", key)
    state = steps.init_state(network, "adam", (1, 1), key, batch, weights)
    cases = np.arange(count)[:, None] % 2, np.ones((1, count, 1), "f"), np.ones((1, 0), bool)
    rates = stack_hyperparameters([config.training])
    return partial(steps.train_step, network, "adam", state, rates, batch, *cases, 1.0, True)


def build_torch_step(pixels: np.ndarray, dtype: str) -> Job:
    model = load_pretrained(18).train().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)

    def step() -> None:
        torch.set_num_threads(CORE_COUNT)
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=dtype != "float32"):
            logits = model.fc(
                model(normalize_pixels(torch.from_numpy(pixels)))[-1].mean(dim=(2, 3))
            )
            loss = torch.nn.functional.cross_entropy(logits, torch.arange(len(pixels)) % 2)
        loss.backward()
        optimizer.step()

    return step


def build_fine_tuning_jobs(pixels: np.ndarray, clock: Callable[[], float]) -> dict[str, Job]:
    torch_jobs = {f"PyTorch {dtype}": build_torch_step(pixels, dtype) for dtype in OPENVINO_DTYPES}
    return {"jbc float32": build_jbc_step(pixels), **torch_jobs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["vit", "resnet", "fine-tuning"])
    parser.add_argument("--size", type=int, nargs=2, default=(460, 700), help="of frozen ResNet-18")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU seconds")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    tasks = {
        "vit": (
            "Frozen ViT-S/14",
            partial(build_frozen_jobs, "dinov2-small"),
            48 * CORE_COUNT,
            (224, 224),
        ),
        "resnet": (
            "Frozen ResNet-18",
            partial(build_frozen_jobs, "resnet18"),
            32 * CORE_COUNT,
            args.size,
        ),
        "fine-tuning": ("Fine-tuning ResNet-18", build_fine_tuning_jobs, 32, (224, 224)),
    }
    rows = []
    for title, build, count, size in map(tasks.__getitem__, args.tasks):
        pixels = np.random.default_rng(0).integers(256, size=(count, *size, 3), dtype=np.uint8)
        seconds = time_jobs(build(pixels, clock), seconds=0, rounds=args.rounds, clock=clock)
        rates = [
            f"{count / seconds[implementation]:.1f}" if implementation in seconds else ""
            for implementation in IMPLEMENTATIONS
        ]
        rows.append([f"{title}, {size[1]}×{size[0]}", *rates])
    print(format_table(["Images a second", *IMPLEMENTATIONS], rows))


if __name__ == "__main__":
    main()
