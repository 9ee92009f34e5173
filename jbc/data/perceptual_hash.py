"""Exact and perceptual image hashes, for finding duplicates under flips and 90° rotations."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

PERCEPTUAL_HASH_PATTERN = "^[0-9a-f]{64}$"
MAX_HAMMING_DISTANCE = 44
"""The maximum number of bits in which the 256-bit perceptual hashes of duplicates may differ.

About 10 bits differ after JPEG compression or resizing, and about 128 for unrelated images.
"""
_THUMBNAIL_SIZE_PX, _MEDIAN_WINDOW_PX = 32, 5
_FREQUENCIES = np.arange(1, 17)
_DCT_BASIS = np.cos(
    np.pi * np.outer(_FREQUENCIES, np.arange(_THUMBNAIL_SIZE_PX) + 0.5) / _THUMBNAIL_SIZE_PX
)
_BACKGROUND_LEVEL_COUNT = 7
_MIN_FOREGROUND_FRACTION, _MIN_TEXTURED_FRACTION = 0.02, 0.08
# Detail saturates beyond this many grey levels, so that captions and edges do not dominate.
_DETAIL_SATURATION = 5
_TABLE_COUNT, _KEY_BIT_COUNT, _MAX_MATCHES_PER_BUCKET = 96, 20, 4
_ORIENTATION_COUNT = 8


def compute_pixel_digest(grey: Image.Image) -> str:
    """Return a digest of the image `grey`, or "" if the image is nearly blank.

    The digest is invariant to lossless re-encoding, flips and 90° rotations.
    """
    histogram, pixels = np.array(grey.histogram(), "<u8"), np.asarray(grey)
    background_count = np.convolve(histogram, np.ones(_BACKGROUND_LEVEL_COUNT)).max()
    if background_count > (1 - _MIN_FOREGROUND_FRACTION) * pixels.size:
        return ""
    # A flip reverses the sums along one axis, and a rotation also swaps the axes.
    axis_sums = [pixels.sum(axis, np.uint32).astype("<u4") for axis in (0, 1)]
    profiles = sorted(min(sums.tobytes(), sums[::-1].tobytes()) for sums in axis_sums)
    return hashlib.sha256(b"".join([*profiles, histogram.tobytes()])).hexdigest()[:20]


def compute_perceptual_hash(grey: Image.Image) -> str:
    """Return a 256-bit hash in hexadecimal, or "" if `grey` has too little texture.

    The bits are the signs of the low-frequency DCT coefficients of a thumbnail, and few change
    under re-encoding or resizing. Subtracting the local median first removes the brightness and
    the contour, which different mammograms share.
    """
    size, window = (_THUMBNAIL_SIZE_PX,) * 2, (_MEDIAN_WINDOW_PX,) * 2
    thumbnail = np.asarray(grey.convert("F").resize(size, Image.Resampling.BILINEAR))
    windows = sliding_window_view(np.pad(thumbnail, _MEDIAN_WINDOW_PX // 2, "edge"), window)
    detail = thumbnail - np.sort(windows.reshape(*size, -1))[..., _MEDIAN_WINDOW_PX**2 // 2]
    coefficients = _DCT_BASIS @ (detail / (abs(detail) + _DETAIL_SATURATION)) @ _DCT_BASIS.T
    # Half of the coefficients of any symmetric pattern are zero, so such patterns would all match.
    is_symmetric = np.mean(abs(coefficients) < 1e-3) > 0.2
    if is_symmetric or np.mean(abs(detail) > 0.5) < _MIN_TEXTURED_FRACTION:
        return ""
    return np.packbits(coefficients > 0).tobytes().hex()


def find_matching_pairs(query_hashes: Iterable[str], target_hashes: Iterable[str]) -> np.ndarray:
    """Return the query and target indices [2, n] of hashes within `MAX_HAMMING_DISTANCE`.

    This is locality-sensitive hashing: each table buckets the targets by a random subset of hash
    bits, and only hashes in the same bucket are compared. A pair at distance 32 is missed with
    probability 0.001. If an image has many duplicates, only some of the pairs are returned.
    """
    orientations = _generate_orientations(_unpack_hashes(query_hashes))
    queries = np.concatenate([_pack_words(bits) for bits in orientations])
    query_count = len(queries) // _ORIENTATION_COUNT
    targets = _pack_words(_unpack_hashes(target_hashes))
    if not (query_count and len(targets)):
        return np.empty((2, 0), int)
    query_columns = np.ascontiguousarray(queries.T)
    # The bucket count grows with the target count, so that chance collisions stay rare.
    index_bits = int(16 * len(targets)).bit_length()
    # The legacy generator's stream is frozen, so every NumPy version finds the same pairs.
    rng, pair_codes = np.random.RandomState(0), []
    for _ in range(_TABLE_COUNT):
        mask = _pack_words(rng.permutation(256)[None] < _KEY_BIT_COUNT)[0]
        multipliers = rng.randint(2**64, size=4, dtype=np.uint64) | np.uint64(1)
        query_rows, target_rows = _find_bucket_collisions(
            _compute_buckets(query_columns, mask, multipliers, index_bits),
            _compute_buckets(targets.T, mask, multipliers, index_bits),
            index_bits,
        )
        distances = np.bitwise_count(queries[query_rows] ^ targets[target_rows]).sum(1)
        is_match = distances <= MAX_HAMMING_DISTANCE
        pair_codes.append(query_rows[is_match] % query_count * len(targets) + target_rows[is_match])
        if len(pair_codes) > 8:  # Deduplicate periodically, to bound the memory use.
            pair_codes = [pd.unique(np.concatenate(pair_codes))]
    return np.array(np.divmod(pd.unique(np.concatenate(pair_codes)), len(targets)))


def _unpack_hashes(hashes: Iterable[str]) -> np.ndarray:
    """Return the bits [n, 16, 16] of hexadecimal `hashes`."""
    packed = np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8)
    return np.unpackbits(packed).view(bool).reshape(-1, len(_FREQUENCIES), len(_FREQUENCIES))


def _pack_words(bits: np.ndarray) -> np.ndarray:
    """Pack the 256 `bits` of each hash into 64-bit words [n, 4]."""
    return np.packbits(bits).view("<u8").reshape(-1, 4)


def _generate_orientations(bits: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the hash `bits` [n, 16, 16] for each of the 8 flips and rotations of the images.

    Flipping an image negates the odd-frequency DCT coefficients along the flipped axis.
    """
    is_odd = _FREQUENCIES % 2 == 1
    for oriented in (bits, bits.swapaxes(1, 2)):
        yield oriented
        yield oriented ^ is_odd
        yield oriented ^ is_odd[:, None]
        yield oriented ^ is_odd ^ is_odd[:, None]


def _compute_buckets(
    columns: np.ndarray, mask: np.ndarray, multipliers: np.ndarray, index_bits: int
) -> np.ndarray:
    """Return a multiply-shift hash, `index_bits` wide, of the masked bits of `columns` [4, n]."""
    total = np.zeros(columns.shape[1], np.uint64)
    for words, word_mask, multiplier in zip(columns, mask, multipliers, strict=True):
        total += (words & word_mask) * multiplier
    return (total >> np.uint64(64 - index_bits)).view(np.int64)


def _find_bucket_collisions(
    query_buckets: np.ndarray, target_buckets: np.ndarray, index_bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the queries and the targets that share a bucket.

    Each query gets at most `_MAX_MATCHES_PER_BUCKET` targets, so n duplicates do not cost O(n²).
    """
    order = np.argsort(target_buckets, kind="stable")
    sorted_buckets = target_buckets[order]
    is_occupied = np.zeros(2**index_bits, bool)
    is_occupied[target_buckets] = True
    hits = np.flatnonzero(is_occupied[query_buckets])
    starts = np.searchsorted(sorted_buckets, query_buckets[hits])
    indices = starts[:, None] + np.arange(_MAX_MATCHES_PER_BUCKET)
    padded_buckets = np.append(sorted_buckets, [-1] * _MAX_MATCHES_PER_BUCKET)
    is_collision = padded_buckets[indices] == query_buckets[hits, None]
    return hits[is_collision.nonzero()[0]], order[indices[is_collision]]
