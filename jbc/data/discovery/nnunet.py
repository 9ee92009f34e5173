"""Detect nnU-Net's layout of imagesTr/CASE_0000.png and labelsTr/CASE.png.

The directory suffixes Ts and Val are recognized in addition to Tr.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from jbc.data.discovery.companions import MASKS_CATEGORY, Companions

_DIRECTORY = re.compile(r"(images|labels)(tr|ts|val?)", re.IGNORECASE)
_CHANNEL = re.compile(r"(.+)_(00\d\d)")
_FIRST_CHANNEL = "0000"
_EXTRA_CHANNELS_CATEGORY = "additional channels of nnU-Net cases, of which only _0000 is read"


def find_nnunet_companions(paths: Sequence[Path]) -> Companions:
    """Return the label maps and additional channels among `paths`, and each image's label map."""
    images: defaultdict[object, dict[str, Path]] = defaultdict(dict)
    label_maps: defaultdict[object, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        directory = path.absolute().parent
        if match := _DIRECTORY.fullmatch(directory.name):
            files = images if match[1].casefold() == "images" else label_maps
            files[directory.parent, match[2].casefold()][_get_stem(path)] = path

    companions = Companions(set(), {}, {})
    for split, split_images in images.items():
        split_label_maps = label_maps[split]
        companions.add_masks(dict.fromkeys(split_label_maps.values(), MASKS_CATEGORY))
        cases = _group_channels(split_images, split_label_maps)
        for case, (first_channel, *extra_channels) in cases.items():
            companions.categories.update(dict.fromkeys(extra_channels, _EXTRA_CHANNELS_CATEGORY))
            if case in split_label_maps:
                companions.mask_pairs[first_channel] = [split_label_maps[case]]
    return companions


def _group_channels(images: dict[str, Path], label_maps: dict[str, Path]) -> dict[str, list[Path]]:
    """Return the channel files of each case in one split, by case name.

    `images` and `label_maps` map file stems to paths. A suffix such as _0001 is not always a
    channel:
    the Medical Segmentation Decathlon uses such suffixes as case numbers.
    """
    single_channel_cases = {stem: [path] for stem, path in images.items()}
    if images.keys() & label_maps.keys():
        return single_channel_cases
    cases: defaultdict[str, list[Path]] = defaultdict(list)
    for stem, path in sorted(images.items()):
        match = _CHANNEL.fullmatch(stem)
        has_first_channel = match and f"{match[1]}_{_FIRST_CHANNEL}" in images
        cases[match[1] if match and has_first_channel else stem].append(path)
    has_channel_suffixes = len(cases) > 1 and len({len(paths) for paths in cases.values()}) == 1
    return cases if has_channel_suffixes or cases.keys() & label_maps else single_channel_cases


def _get_stem(path: Path) -> str:
    return path.stem.removesuffix(".nii")
