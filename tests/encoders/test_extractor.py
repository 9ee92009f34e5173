"""Ordering, caching and bag handling in `Extractor`."""

from dataclasses import dataclass

import numpy as np
import pytest

from jbc.data.bags import Bag
from jbc.encoders import VECTOR, Encoder, Extractor, batch, sampling
from jbc.encoders.feature_set import MEMBERS, FeatureSet
from jbc.io.lesions import Lesion
from jbc.runtime import ragged


@dataclass(frozen=True)
class ChannelEncoder(Encoder):
    """Outputs the mean and the top-left pixel of one colour channel."""

    index: int

    def __call__(self, images):
        plane = images.pixels[..., self.index]
        return {VECTOR: plane.mean((1, 2))[:, None], "corner": plane[:, :1, 0]}


@pytest.fixture
def decode_calls(monkeypatch):
    """Return a list that gains one element for each decoded image."""
    calls, decode_image = [], batch.decode_image
    monkeypatch.setattr(
        batch, "decode_image", lambda *arguments: calls.append(1) or decode_image(*arguments)
    )
    return calls


def test_extractor_preserves_order_and_writes_no_cache_without_fingerprints(decode_calls, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(70, 32, 32, 3), dtype=np.uint8)
    encoders = [("z", ChannelEncoder(0)), ("a", ChannelEncoder(1)), ("z", ChannelEncoder(2))]
    features = Extractor(encoders, (32, 32))(list(images))
    assert [name for name in features if "." not in name] == ["z", "a"]
    np.testing.assert_array_equal(features["z"], images.mean((1, 2))[:, [0, 2]])
    np.testing.assert_array_equal(features["a.corner"], images[:, :1, 0, 1])
    assert len(decode_calls) == len(images)
    assert not any(tmp_path.iterdir())


def test_select_encoders_runs_only_required_encoders(pixels):
    extractor = Extractor(
        [("required", ChannelEncoder(0)), ("faulty", ChannelEncoder(9))], (64, 64)
    )
    assert set(extractor.select_encoders(["required.corner"])(list(pixels))) == {
        "required",
        "required.corner",
    }


@pytest.mark.parametrize(("count", "restained_rows"), [(4, [0, 1, 2, 3]), (5, [3, 4])])
def test_restaining_is_limited_to_sample_of_large_dataset(monkeypatch, count, restained_rows):
    monkeypatch.setattr(sampling, "RESTAINING_SAMPLE_SIZE", 2)
    images = np.random.default_rng(0).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
    extractor = Extractor(
        [("robust", ChannelEncoder(0)), ("restained2", ChannelEncoder(1))], (8, 8)
    )
    features = sampling.extract_with_restaining_sample(
        extractor, list(images), np.arange(count)[::-1]
    )
    expected = images.mean((1, 2))
    expected[np.setdiff1d(range(count), restained_rows), 1] = np.nan
    np.testing.assert_array_equal(features["robust"], expected[:, :1])
    np.testing.assert_allclose(features["restained2"], expected[:, 1:2])


def test_cache_ignores_encoder_name_and_misses_when_inputs_change(pixels, decode_calls):
    def extract(name="a", channel=0, size=(64, 64), images=pixels):
        decode_calls.clear()
        return Extractor([(name, ChannelEncoder(channel))], size)(list(images), "xyz")[name]

    first = extract()
    np.testing.assert_array_equal(extract(name="b"), first)
    assert not decode_calls
    lesions = [Lesion(image, 20, 20, 16) for image in pixels]
    for change in ({"channel": 1}, {"size": (32, 32)}, {"images": lesions}):
        assert not np.array_equal(extract(**change), first)


@pytest.mark.parametrize("max_bytes", [2**20, 16])
def test_bag_instances_follow_order_of_images(decode_calls, monkeypatch, max_bytes):
    monkeypatch.setattr(ragged, "_MAX_IN_MEMORY_BYTES", max_bytes)
    images = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    cases = [Bag([*images[:3]], "abc"), images[3]]
    extractor = Extractor([("mean", ChannelEncoder(0))], (32, 32))
    for _ in ("computed", "cached"):
        decode_calls.clear()
        features = FeatureSet.from_arrays(extractor(cases, "xd")).take(np.array([1, 0]))
        instances = features.get_instances("mean").read(1).ravel()
        np.testing.assert_allclose(instances, images[:3, ..., 0].mean((1, 2)))
        np.testing.assert_allclose(features["mean"][1], images[:3, ..., 0].mean())
        assert features.get_instances(MEMBERS).read(1).tolist() == [0, 1, 2]
    assert not decode_calls


@pytest.mark.parametrize(("max_pixels", "decode_count"), [(3 * 64 * 64, 1), (3 * 64 * 64 - 1, 2)])
def test_image_batch_decodes_once_within_memory_budget(
    decode_calls, monkeypatch, max_pixels, decode_count
):
    monkeypatch.setattr(batch, "_MAX_CACHED_PIXELS", max_pixels)
    pixels = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)
    images = batch.ImageBatch(list(pixels), (32, 32))
    assert images.pixels.shape == (3, 32, 32, 3)
    shared_pixels = images.get_or_compute(lambda content, _: np.asarray(content.image))
    np.testing.assert_array_equal(shared_pixels, pixels)
    assert len(decode_calls) == 3 * decode_count
