"""Detect the mask files among a set of image files.

A file is classified as a mask if at least two of three criteria are met: the path contains the word
"mask"; the pixels are piecewise constant; the file has a counterpart, which is an image whose path
differs by one word. One criterion is insufficient, because some acquired images meet one too.
"""

import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from jbc.data.class_semantics import infer_diagnoses
from jbc.data.discovery.companions import MASKS_CATEGORY
from jbc.data.discovery.mask_content import ContentReader, ImageContent
from jbc.data.discovery.mask_names import ParsedName, get_number_tokens
from jbc.runtime.threads import map_in_threads

MASK_SUFFIX_PATTERN = re.compile(r"[_-]mask([_-]?\d+)?$", re.IGNORECASE)

_MASK_WORDS = ("mask", "masks")
# The number of most frequent path words that are tested as mask markers. A marker is frequent,
# because there are about as many masks as images.
_MAX_WORD_COUNT = 64
_SAMPLE_SIZE = 12


def find_masks(names: list[ParsedName], get_content: ContentReader) -> dict[Path, str]:
    """Return a mapping from the path of each mask among `names` to a display category."""
    masks: dict[Path, str] = {}
    for word in _MASK_WORDS:
        for name, has_counterpart in _match_counterparts(word, names):
            # CBIS-DDSM's directory "ROI mask images" also has crops, with the same file names.
            is_name_reliable = word in name.stem or name.path.suffix != ".dcm"
            is_named_mask = has_counterpart and is_name_reliable
            if is_named_mask or get_content(name.path) is not ImageContent.CONTINUOUS_TONE:
                masks[name.path] = MASKS_CATEGORY

    names = [name for name in names if name.path not in masks]
    word_counts = Counter(word for name in names for word in sorted(name.words))
    frequent_words = word_counts.most_common(_MAX_WORD_COUNT)
    diagnosis_words = {word for word, _ in frequent_words if infer_diagnoses([word])}
    # Suffixes are tried last, because a word is more informative in the category.
    for word, count in sorted(frequent_words, key=lambda item: item[0].startswith(".")):
        if count == len(names) or _is_class_name(word, diagnosis_words, names):
            continue
        if paths := _find_masks_with_word(word, names, get_content):
            masks |= dict.fromkeys(paths, f"{MASKS_CATEGORY}, with '{word}' in their paths")
            names = [name for name in names if name.path not in masks]
    return masks


def _is_class_name(word: str, diagnosis_words: set[str], names: list[ParsedName]) -> bool:
    """Return whether `word` names a class, and therefore cannot be a mask marker.

    `word` must be one of several `diagnosis_words`, and no path may contain both `word` and another
    diagnosis word. For example, benign/1.png is not a mask of malignant/1.png, but
    benign/1_tumor.png may be a mask of benign/1.png.
    """
    if word not in diagnosis_words or len(diagnosis_words) < 2:
        return False
    return all(name.words & diagnosis_words == {word} for name in names if word in name.words)


def _find_masks_with_word(
    word: str, names: list[ParsedName], get_content: ContentReader
) -> list[Path]:
    """Return the files with `word` in their paths that have mask content and a counterpart.

    The result is [] as soon as a sampled file is continuous-tone, so usually few files are decoded.
    """
    paths = [name.path for name in names if word in name.words]
    if not paths:
        return []
    # The sample is random, because a regular stride could alias with alternating images and masks.
    sample_indices = np.random.default_rng(0).permutation(len(paths))[:_SAMPLE_SIZE]
    for index in (0, *sample_indices):
        if get_content(paths[index]) is ImageContent.CONTINUOUS_TONE:
            return []
    matches = _match_counterparts(word, names, get_content)
    candidates = [name.path for name, has_counterpart in matches if has_counterpart]
    contents = list(map_in_threads(get_content, candidates))
    # A healthy case has a blank mask, but if all files are blank they are a class of empty tiles.
    if ImageContent.PIECEWISE_CONSTANT not in contents:
        return []
    return [
        path
        for path, content in zip(candidates, contents, strict=True)
        if content in (ImageContent.PIECEWISE_CONSTANT, ImageContent.BLANK)
    ]


def _match_counterparts(
    word: str, names: list[ParsedName], get_content: ContentReader | None = None
) -> list[tuple[ParsedName, bool]]:
    """Return (name, has_counterpart) for each of `names` that contains `word`.

    A counterpart is a file with a matching stem and without `word`. If `get_content` is passed, the
    files without `word` must include a continuous-tone image, and the match is less strict: stems
    match if their numbers are equal, as in gt_7 and img_7, and a stem without numbers matches any
    file in the same directory.
    """
    candidates = [name for name in names if word in name.words]
    if not candidates:
        return []
    paths_by_key: defaultdict[object, list[Path]] = defaultdict(list)
    for name in names:
        if word not in name.words:
            paths_by_key[name.stem].append(name.path)
            if get_content:
                paths_by_key[get_number_tokens(name.stem)].append(name.path)
                paths_by_key[name.path.parent].append(name.path)
    # Without any continuous-tone image, the dataset consists of drawings or silhouettes.
    if get_content and not any(
        get_content(paths[0]) is ImageContent.CONTINUOUS_TONE for paths in paths_by_key.values()
    ):
        return []

    def has_counterpart(name: ParsedName) -> bool:
        tokens = tuple(token for token in name.stem if token != word)
        keys: list[object] = [tokens[:length] for length in range(1, len(tokens) + 1)]
        if get_content:
            keys.append(get_number_tokens(tokens) or name.path.parent)
        return any(key in paths_by_key for key in keys)

    return [(name, has_counterpart(name)) for name in candidates]
