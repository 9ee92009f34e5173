"""Embed a slide's tiles with OpenSlide, a PyTorch data loader and timm: the slide baseline.

    python -m tools.benchmarks.peers.slides SLIDE BOXES.npy

The tile coordinates are an input, so tissue detection is excluded. It prints the loop's seconds.
"""

import os
import sys
import time

import numpy as np
import openslide
import timm
import torch
from PIL import Image

DINO, TILE_SIZE_PX = "vit_small_patch14_reg4_dinov2.lvd142m", 224
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Tiles(torch.utils.data.Dataset):
    def __init__(self, path, boxes):
        self.path, self.boxes, self.slide = path, boxes.tolist(), None

    def __len__(self):
        return len(self.boxes)

    def __getitem__(self, index):
        self.slide = slide = self.slide or openslide.OpenSlide(self.path)
        left, top, right, _ = self.boxes[index]
        level = slide.get_best_level_for_downsample(1.01 * (right - left) / TILE_SIZE_PX)
        region_size_px = round((right - left) / slide.level_downsamples[level])
        tile = slide.read_region((left, top), level, (region_size_px, region_size_px)).convert(
            "RGB"
        )
        pixels = np.array(tile.resize((TILE_SIZE_PX, TILE_SIZE_PX), Image.Resampling.BICUBIC))
        return ((torch.from_numpy(pixels) / 255 - MEAN) / STD).permute(2, 0, 1)


@torch.inference_mode()
def main(path, boxes):
    model = timm.create_model(DINO, pretrained=True, img_size=TILE_SIZE_PX).eval()
    workers = min(8, len(os.sched_getaffinity(0)))
    loader = torch.utils.data.DataLoader(Tiles(path, np.load(boxes)), 8, num_workers=workers)
    start = time.perf_counter()
    torch.cat([model(batch) for batch in loader])
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
