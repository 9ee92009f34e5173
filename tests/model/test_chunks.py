"""Chunked prediction decodes each image once, and its result does not depend on the chunks."""

import numpy as np
import pandas as pd
import pytest

import jbc
from jbc.encoders import batch
from jbc.io.images import decode_image
from jbc.io.lesions import get_frame
from jbc.model import chunks

SETTINGS = {
    "classifier.kind": "lda",
    "network.trunk": "none",
    "features.families": "glcm",
    "selection.optimizer": "none",
    "bags.pooling": "mean",
    "preprocess.remove_borders": True,
}


@pytest.fixture(scope="module", params=["none", "folder"])
def model(request, images, tmp_path_factory):
    config = jbc.load_config().with_values(SETTINGS | {"data.bag_column": request.param})
    return jbc.load(jbc.train(images, config, out=tmp_path_factory.mktemp("chunks") / "run").folder)


def test_predict_decodes_every_file_once(model, images, monkeypatch):
    decoded_files = []

    def record_decoding(source):
        file = get_frame(source).file
        if not isinstance(file, np.ndarray):
            decoded_files.append(file)
        return decode_image(source)

    for module in (chunks, batch):
        monkeypatch.setattr(module, "decode_image", record_decoding)
    assert model.extractor.reads_originals
    model.predict(images)
    assert sorted(decoded_files) == sorted(images.rglob("*.png"))


def test_predict_gives_same_table_when_memory_limit_splits_chunks(model, images, monkeypatch):
    expected, chunk_indices = model.predict(images), []
    monkeypatch.setattr(chunks, "_MAX_DECODED_BYTES", 1)
    actual = model.predict(images, on_scored=lambda indices, *_: chunk_indices.append(indices))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
    assert len(chunk_indices) == len(expected)
    assert np.concatenate(chunk_indices).tolist() == list(range(48))
