"""The PyTorch baselines of the GPU benchmark. Each job synchronizes its device before returning."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.nn import functional

from tools.benchmarks.peers.resnet import TorchResNet

Job = Callable[[], object]
torch.backends.cudnn.benchmark = True


def _synchronize_after(device: str, work: Job) -> Job:
    @torch.inference_mode()
    def run_job() -> None:
        work()
        torch.get_device_module(device).synchronize()

    return run_job


def _build_extraction_job(
    device: str, pool: Callable[..., Any], pixels: np.ndarray, batch: int
) -> Job:
    def embed_batch(images: torch.Tensor) -> torch.Tensor:
        return pool((images.to(device).permute(0, 3, 1, 2).bfloat16() / 255 - 0.45) / 0.225)

    batches = torch.from_numpy(pixels).split(batch)
    return _synchronize_after(
        device, lambda: torch.cat([embed_batch(images) for images in batches]).float().cpu()
    )


def build_resnet18_job(device: str, pixels: np.ndarray, batch: int) -> Job:
    model = fuse(TorchResNet(18).eval())
    model.to(device, torch.bfloat16, memory_format=torch.channels_last)

    def pool(images: torch.Tensor) -> torch.Tensor:
        return torch.cat([maps.mean(dim=(2, 3)) for maps in model(images)], dim=1)

    return _build_extraction_job(device, pool, pixels, batch)


def build_dinov2_job(device: str, pixels: np.ndarray, batch: int) -> Job:
    """Build the matrix products and fused attention of ViT-S/14, without class token or layer
    scale.
    """
    layer_options = {"activation": "gelu", "batch_first": True, "norm_first": True}
    blocks = nn.Sequential(
        *(nn.TransformerEncoderLayer(384, 6, 1536, **layer_options) for _ in range(12))
    )
    patches = nn.Conv2d(3, 384, 14, 14)
    for module in (blocks, patches):
        module.eval().to(device, torch.bfloat16)
    return _build_extraction_job(
        device, lambda x: blocks(patches(x).flatten(2).mT).mean(1), pixels, batch
    )


def build_dwt_job(device: str, images: Any, bank: list[list[float]]) -> Job:
    """Build a three-level DWT with zero padding, as one strided convolution per level."""
    taps = torch.tensor(bank[2:], device=device)
    filters = torch.einsum("ar,bc->abrc", taps, taps).flatten(0, 1)[:, None]
    start = torch.tensor(np.asarray(images), device=device)[:, None]

    def decompose() -> list[torch.Tensor]:
        bands = [start]
        for _ in range(3):
            bands.append(functional.conv2d(bands[-1][:, :1], filters, stride=2, padding=6))
        return bands

    return _synchronize_after(device, decompose)


def build_median_job(device: str, images: Any) -> Job:
    start = torch.tensor(np.asarray(images), device=device)[:, None]

    def apply_filter() -> torch.Tensor:
        padded = functional.pad(start, (1, 1, 1, 1), mode="replicate")
        return functional.unfold(padded, 3).median(dim=1).values

    return _synchronize_after(device, apply_filter)


def build_gwo_job(device: str, rotation: np.ndarray, population_size: int, steps: int) -> Job:
    """Build a vectorized grey wolf optimizer on a rotated Rastrigin function."""
    matrix = torch.tensor(rotation, device=device)

    def search() -> torch.Tensor:
        population = 10 * torch.rand(population_size, len(matrix), device=device) - 5
        leaders, leader_costs = population[:3], torch.full((3,), torch.inf, device=device)
        for amplitude in np.linspace(2, 0, steps).tolist():
            rotated = population @ matrix
            costs = (rotated**2 + 10 - 10 * torch.cos(2 * torch.pi * rotated)).sum(1)
            leader_costs, best = torch.cat([leader_costs, costs]).topk(3, largest=False)
            leaders = torch.cat([leaders, population])[best]
            stride, pull = 2 * torch.rand(2, 3, *population.shape, device=device)
            distance = (pull * leaders[:, None] - population).abs()
            population = (
                (leaders[:, None] - amplitude * (stride - 1) * distance).mean(0).clip(-5, 5)
            )
        return leader_costs

    return _synchronize_after(device, search)
