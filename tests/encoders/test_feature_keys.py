"""`FeatureKey` formats and parses the feature names that saved runs contain."""

import pytest

from jbc.encoders.feature_keys import FeatureKey, format_view_name, is_view_name
from jbc.encoders.robust import StainPair, find_robust_parts


@pytest.mark.parametrize(
    ("name", "key"), [("view1", FeatureKey("view1")), ("view1.means", FeatureKey("view1", "means"))]
)
def test_feature_key_round_trips_through_stored_name(name, key):
    assert (FeatureKey.from_name(name), key.name) == (key, name)


def test_is_view_name_accepts_only_trunk_embeddings():
    names = [format_view_name(0), format_view_name(11), "view1.maps", "viewer", "features"]
    assert [name for name in names if is_view_name(name)] == ["view1", "view12"]


def test_find_robust_parts_pairs_embedding_with_its_first_tiles():
    names = ["view1", "robust.first", "robust2.pooled3"]
    expected = {"robust2.pooled3": StainPair("restained2.first3", "robust2.first3")}
    assert find_robust_parts(names) == expected
