"""Build the notes of a run that report the resolution, number and damage of the tiles."""

from collections.abc import Sequence

import numpy as np

from jbc.config.image_resolution import format_range
from jbc.config.tiles import TileOptions
from jbc.encoders.feature_set import BOXES, FeatureSet
from jbc.encoders.tiles import TILING_METADATA, count_damaged_tiles, read_tiling_metadata
from jbc.errors import format_truncated_list


def describe_tiles(
    options: TileOptions, case_ids: Sequence[str], features: FeatureSet
) -> list[str]:
    """Return notes on tile resolution, tile counts and undecodable tiles, or [] without tiling."""
    if not options.on:
        return []
    metadata, boxes = read_tiling_metadata(features), features.get_instances(BOXES)
    if options.kind == "tissue":
        native_mpps = np.concatenate([case.mpp for case in metadata])
        ranking = "with the highest nuclei density"
        note = (
            f"Tissue is divided into tiles of {options.side * options.mpp:.3g} µm: {options.side} "
            f"pixels at {options.mpp:g} µm per pixel, from images at "
            f"{format_range(native_mpps, '.3g')} µm per pixel."
        )
    else:
        native_sizes_px = np.array([case_boxes[0, 2] - case_boxes[0, 0] for case_boxes in boxes])
        ranking = "with the highest intensity"
        note = (
            f"Images are divided into tiles of {options.side} pixels, at "
            f"{format_range(100 * options.side / native_sizes_px, '.0f')}% of their native size "
            f"({options.long_side} pixels on the longer side)."
        )
    note += f" Each case has {format_range(boxes.sizes, 'd')} tiles."
    available_counts = [np.sum(case.candidate_count - case.damaged_count) for case in metadata]
    truncated_count = np.sum(boxes.sizes < available_counts)
    if truncated_count:
        note += (
            f" {truncated_count} of {len(boxes.sizes)} have more, of which the {options.most} "
            f"{ranking} are used; --set tiles.most=all trains on all of them."
        )
    return [note, *describe_damaged_tiles(case_ids, features)]


def describe_damaged_tiles(case_ids: Sequence[str], features: FeatureSet) -> list[str]:
    """Return a note that lists the cases with undecodable tiles, or no note if there are none."""
    if TILING_METADATA not in features:
        return []
    counts = count_damaged_tiles(features).tolist()
    entries = [
        f"{case_id} ({count})" for case_id, count in zip(case_ids, counts, strict=False) if count
    ]
    if not entries:
        return []
    return [
        f"Damaged tiles are excluded from {format_truncated_list(entries, 20)}. Copy or scan "
        "those slides again."
    ]
