"""Detect overlays, which are copies of an image with a drawn contour or mask."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from scipy import ndimage

from jbc.data.class_semantics import infer_diagnoses
from jbc.data.discovery.mask_content import ContentReader, ImageContent
from jbc.data.discovery.mask_names import ParsedName, get_number_tokens
from jbc.errors import InputError
from jbc.io.images.pixels import open_image
from jbc.io.slides import is_whole_slide
from jbc.runtime.threads import map_in_threads

_NameIndex = dict[object, list[ParsedName]]

OVERLAYS_CATEGORY = "overlays, which are copies of images with a mask or contour drawn on them"
OVERLAY_WORDS = frozenset({"overlay", "overlays", "overlaid", "overlayed", "outlined"})
_FILLER_WORDS = frozenset({"mask", "masks", "gt", "seg", "roi", "with", "image", "img"})
_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff"}
_MAX_WORD_COUNT, _SAMPLE_SIZE, _MAX_CANDIDATE_COUNT = 64, 8, 3
# `_MAX_NOISE` is the largest pixel change that JPEG re-encoding causes, and `_MIN_CHANGE` is the
# smallest that counts as drawing. Both are in 8-bit levels.
_MAX_NOISE, _MIN_CHANGE = 10, 30
_MAX_OVERLAY_FRACTION, _MAX_STAIN_CHROMA, _MAX_FILL_CONTRAST = 0.75, 130, 0.9
_MIN_UNCHANGED_FRACTION, _MAX_LINE_WIDTH_PX = 0.4, 6


def find_named_overlays(names: Sequence[ParsedName], get_content: ContentReader) -> list[Path]:
    """Return the overlays among `names` whose path contains one of `OVERLAY_WORDS`.

    An overlay must be continuous-tone, and have an original image among `names`. A
    piecewise-constant file is a mask regardless of the words in the path.
    """
    copies = [name for name in names if name.words & OVERLAY_WORDS]
    if not copies:
        return []
    pairs = _pair_with_originals(copies, OVERLAY_WORDS, _index_names(names), get_content)
    return [path for path, _ in pairs if get_content(path) is ImageContent.CONTINUOUS_TONE]


def find_unnamed_overlays(names: Sequence[ParsedName], get_content: ContentReader) -> list[Path]:
    """Return the overlays among `names`, found by comparing pixels with the original images.

    The paths of an overlay and the original differ by one word, not necessarily in `OVERLAY_WORDS`.
    A word is rejected if the first sampled pair is unrelated, so usually few files are decoded.
    """
    names = [name for name in names if name.path.suffix.lower() in _SUFFIXES]
    word_counts = Counter(word for name in names for word in sorted(name.words))
    index, count_drawn_pixels = _index_names(names), cache(_count_drawn_pixels)
    overlays: set[Path] = set()
    for word, count in word_counts.most_common(_MAX_WORD_COUNT):
        # Each overlay has an original, which lacks the word.
        if count > _MAX_OVERLAY_FRACTION * len(names) or infer_diagnoses([word]):
            continue
        words = frozenset([word])
        copies = [name for name in names if word in name.words and name.path not in overlays]
        sample = copies[:: 1 + len(copies) // _SAMPLE_SIZE]
        sample = [name for name in sample if not is_whole_slide(name.path)]
        sample_pairs = _pair_with_originals(sample, words, index, get_content)
        first_pair = next(sample_pairs, None)
        if not first_pair or count_drawn_pixels(first_pair) is None:
            continue
        pairs = list(_pair_with_originals(copies, words, index, get_content))
        drawn_counts = list(map_in_threads(count_drawn_pixels, pairs))
        # The overlay of a healthy case has no drawn pixels. If none has any, these are duplicates.
        if any(drawn_counts):
            for (path, _), drawn_count in zip(pairs, drawn_counts, strict=True):
                if drawn_count is not None:
                    overlays.add(path)
    return sorted(overlays)


def _index_names(names: Sequence[ParsedName]) -> _NameIndex:
    """Return `names` indexed by stem, by the stem's numbers and by parent directory."""
    index: _NameIndex = defaultdict(list)
    for name in names:
        stem = tuple(token for token in name.stem if token not in _FILLER_WORDS)
        for key in {stem, get_number_tokens(stem), name.path.parent}:
            index[key].append(name)
    return index


def _pair_with_originals(
    copies: Sequence[ParsedName],
    words: frozenset[str],
    index: _NameIndex,
    get_content: ContentReader,
) -> Iterator[tuple[Path, Path]]:
    """Yield (copy path, original path) for each of `copies` that has an original in `index`.

    The original is the nearest continuous-tone image whose name is equal except for `words`.
    """
    ignored_words = words | _FILLER_WORDS
    for name in copies:
        stem = tuple(token for token in name.stem if token not in ignored_words)
        keys = [stem, stem[:-1], get_number_tokens(stem)] if stem else [name.path.parent]
        directories = set(name.path.parent.parts)
        candidates: list[Path] = []
        for key in filter(None, keys):
            paths = [other.path for other in index.get(key, ()) if not other.words & words]
            paths.sort(key=lambda path: -len(directories.intersection(path.parts)))
            candidates += paths[:_MAX_CANDIDATE_COUNT]
        for candidate in candidates:
            if get_content(candidate) is ImageContent.CONTINUOUS_TONE:
                yield name.path, candidate
                break


def _count_drawn_pixels(pair: tuple[Path, Path]) -> int | None:
    """Return the number of drawn pixels in `pair` (copy, original), or None for a non-overlay."""
    try:
        copy, original = (np.asarray(open_image(path), np.int16) for path in pair)
    except InputError:
        return None
    if copy.shape != original.shape:
        return None
    step = 1 + max(copy.shape) // 256
    gray, copy_gray = (pixels[::step, ::step].mean(-1) for pixels in (original, copy))
    # Unrelated scans share smooth regions, so only pixels on an edge are evidence of a copy.
    gradient, copy_gradient = np.diff(gray), np.diff(copy_gray)
    is_edge = np.abs(gradient) > _MAX_NOISE / 2
    is_unchanged = np.abs(copy_gradient - gradient) <= np.abs(gradient) / 2
    is_unchanged &= np.abs(copy_gray - gray)[:, 1:] <= _MAX_NOISE
    if not is_edge.any() or is_unchanged[is_edge].mean() < _MIN_UNCHANGED_FRACTION:
        return None
    is_drawn = np.abs(copy - original).max(-1) >= _MIN_CHANGE
    if not is_drawn.any():
        return 0
    if _is_painted(copy[is_drawn], original[is_drawn]):
        return int(is_drawn.sum())
    # Contrast enhancement also changes gray levels, so the changed pixels must form a thin line
    # that is nearly black or white.
    is_line = not ndimage.minimum_filter(is_drawn, _MAX_LINE_WIDTH_PX + 1).any()
    is_saturated = np.minimum(copy[is_drawn], 255 - copy[is_drawn]).max(-1) <= _MAX_NOISE
    return int(is_drawn.sum()) if is_line and is_saturated.mean() > 0.75 else None


def _is_painted(copy: np.ndarray, original: np.ndarray) -> bool:
    """Return whether the pixels `copy` [n, 3] are `original` blended with a drawing colour.

    The test is asymmetric in `copy` and `original`, so an original is not classified as an overlay.
    """
    if np.median(np.ptp(copy - original, axis=-1)) < _MIN_CHANGE:
        return False
    chromas = [np.median(np.ptp(pixels, axis=-1)) for pixels in (copy, original)]
    if min(chromas) <= _MAX_NOISE or max(chromas) > _MAX_STAIN_CHROMA:
        return bool(chromas[0] > chromas[1])
    # A translucent fill may cancel a stain's colour, but it always lowers the contrast.
    return bool(copy.mean(-1).std() < _MAX_FILL_CONTRAST * original.mean(-1).std())
