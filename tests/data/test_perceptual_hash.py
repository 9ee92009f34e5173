import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from jbc.data import perceptual_hash
from jbc.data.builtin import draw_tissue
from jbc.data.perceptual_hash import (
    MAX_HAMMING_DISTANCE,
    compute_perceptual_hash,
    compute_pixel_digest,
    find_matching_pairs,
)


def to_grey_image(values):
    return Image.fromarray(np.uint8(np.clip(values, 0, 255))).convert("L")


def generate_image(seed):
    return to_grey_image(255 * draw_tissue(np.random.default_rng(seed), 150, 1)[:101])


def compress_as_jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=50)
    return Image.open(file)


def find_pairs(queries, targets):
    return {*map(tuple, find_matching_pairs(queries, targets).T.tolist())}


def format_hashes(bits):
    return [np.packbits(row).tobytes().hex() for row in bits]


@pytest.mark.parametrize("transform", list(Image.Transpose))
def test_hashes_match_rotated_resized_and_compressed_duplicates(transform):
    images = [generate_image(seed) for seed in range(6)]
    transposed = [image.transpose(transform) for image in images]
    digests = [compute_pixel_digest(image) for image in images]
    assert [compute_pixel_digest(image) for image in transposed] == digests
    assert len(set(digests)) == 6
    duplicates = [compress_as_jpeg(image.resize((90, 90))) for image in transposed]
    matches = find_pairs(
        map(compute_perceptual_hash, duplicates), map(compute_perceptual_hash, images)
    )
    assert matches == {(index, index) for index in range(6)}


def test_perceptual_hash_distinguishes_mammograms_with_same_contour():
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:128, :128] / 128
    breast = (x / 0.7) ** 2 + ((y - 0.5) / 0.45) ** 2 < 1
    textures = ndimage.gaussian_filter(rng.normal(0, 60, (40, 128, 128)), (0, 2, 2))
    mammograms = breast * (170 - 80 * x + textures)
    assert np.corrcoef(mammograms.reshape(40, -1)).min() > 0.98
    hashes = [compute_perceptual_hash(to_grey_image(mammogram)) for mammogram in mammograms]
    assert all(hashes)
    assert find_pairs(hashes, hashes) == {(n, n) for n in range(40)}


def test_blank_and_geometric_images_have_no_hash():
    y, x = np.mgrid[:96, :96] - 47.5
    blank = np.full((96, 96), 240)
    speck, faint = blank - 200 * (np.hypot(x - 20, y) < 4), blank + (x * y) % 3
    assert not any(compute_pixel_digest(to_grey_image(pixels)) for pixels in (blank, speck, faint))
    shapes = [blank, speck, blank * (x > 9), blank - (x**2 + y**2) / 99, 128 + 99 * np.cos(x / 2)]
    shapes.append(128 + 99 * np.cos(np.hypot(x, y) / 2))
    assert not any(compute_perceptual_hash(to_grey_image(pixels)) for pixels in shapes)


def test_find_matching_pairs_agrees_with_brute_force():
    rng = np.random.default_rng(0)
    queries = rng.random((600, 256)) < 0.5
    targets = queries ^ (rng.random(queries.shape) < np.linspace(0, 0.3, 600)[:, None])
    distances = (queries[:, None] != targets).sum(-1)
    matches = find_pairs(format_hashes(queries), format_hashes(targets))
    near, allowed = ({*map(tuple, np.argwhere(distances <= n))} for n in (30, MAX_HAMMING_DISTANCE))
    assert near <= matches <= allowed
    assert 200 < len(near) < len(allowed) < 400


@pytest.mark.parametrize("set_bit_fraction", [0.02, 0.5])
def test_find_matching_pairs_bounds_comparisons_among_duplicates(monkeypatch, set_bit_fraction):
    comparison_counts, find_collisions = [], perceptual_hash._find_bucket_collisions

    def count_collisions(*arguments):
        matches = find_collisions(*arguments)
        comparison_counts.append(len(matches[0]))
        return matches

    monkeypatch.setattr(perceptual_hash, "_find_bucket_collisions", count_collisions)
    hashes = format_hashes(np.random.default_rng(0).random((2000, 256)) < set_bit_fraction)
    find_matching_pairs(hashes, hashes)
    assert 0 < max(comparison_counts) < 10 * 2000


def test_distinct_mias_images_do_not_match(real_data):
    hashes = [
        compute_perceptual_hash(Image.open(path))
        for path in sorted(real_data.glob("mias/*.png"))[:60]
    ]
    assert all(hashes)
    assert len(find_pairs(hashes, hashes)) == 60
