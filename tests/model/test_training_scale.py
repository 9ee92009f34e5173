"""A model that does not tile rejects slides and fields far larger than its training images."""

import io

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import jbc
from jbc.config.resolution import resolve_image_options
from jbc.errors import InputError
from jbc.io.frames import Frame, UnreadableImageError
from jbc.model.training_scale import require_training_scale
from jbc.serve.app import create_app
from jbc.serve.scorer import Scorer
from tests.slide_files import create_tissue_image, write_tiff_slide

pytest.importorskip("openslide")

SETTINGS = {
    "network.trunk": "none",
    "robust.trunk": "none",
    "features.families": "glcm",
    "selection.optimizer": "none",
    "classifier.kind": "knn",
}
STAIN = 220, 140, 190


def write_dataset(directory, write_image, seeds):
    for seed in seeds:
        patient_directory = directory / ("benign", "malignant")[seed % 2] / f"P{seed}"
        patient_directory.mkdir(parents=True)
        write_image(patient_directory, seed)
    return directory


def resolve_config(sizes, **values):
    images = [np.full((64, 64, 3), STAIN, np.uint8)] * len(sizes)
    return resolve_image_options(jbc.load_config().with_values(values), images, np.array(sizes))


def create_field(size_px, colour=STAIN):
    return np.broadcast_to(np.uint8(colour), (size_px, size_px, 3))


@pytest.fixture(scope="module")
def slide_directory(tmp_path_factory):
    def write_slide(directory, seed):
        image = create_tissue_image(512, 256, [(0, 0, 448, 224)], seed)
        write_tiff_slide(directory / f"slide{seed}.svs", image, (1,), aperio_metadata="|MPP = 1")

    return write_dataset(tmp_path_factory.mktemp("slides"), write_slide, range(20, 32))


@pytest.fixture(scope="module")
def field_run(tmp_path_factory):
    def write_field(directory, seed):
        create_tissue_image(96, 96, [(0, 0, 96, 96)], seed).save(directory / f"field{seed}.png")

    directory = tmp_path_factory.mktemp("fields")
    data = write_dataset(directory / "data", write_field, range(12))
    return jbc.train(data, jbc.load_config().with_values(SETTINGS), out=directory / "run").folder


@pytest.mark.parametrize("command", [jbc.evaluate, jbc.calibrate])
def test_commands_reject_slides(field_run, slide_directory, tmp_path, command):
    with pytest.raises(InputError, match=r"\.svs.*tiles\.kind=tissue"):
        command(field_run, slide_directory, out=tmp_path / "output", other_patients=True)


def test_predict_and_serve_reject_slide_and_large_field(field_run, slide_directory, tmp_path):
    Image.new("RGB", (2100, 2100), STAIN).save(large_path := tmp_path / "large.jpg")
    paths, errors = [next(slide_directory.rglob("*.svs")), large_path], []
    field_path = next((field_run.parent / "data").rglob("*.png"))
    table = jbc.load(field_run).predict([*paths, field_path], on_unreadable=errors.append)
    assert table["path"].tolist() == [str(field_path)]
    assert ["tiles.kind=tissue" in str(error) for error in errors] == [True, True]
    client = TestClient(create_app(Scorer.from_run(field_run), io.BytesIO()), "http://localhost")
    for path in paths:
        response = client.post("/predict", content=path.read_bytes())
        assert response.is_client_error and "tiles.kind=tissue" in response.text


def test_model_trained_without_tiles_on_slides_scores_slides(slide_directory, tmp_path):
    config = jbc.load_config().with_values(SETTINGS | {"tiles.kind": "none"})
    results = jbc.train(slide_directory, config, out=tmp_path / "run")
    assert len(jbc.load(results.folder).predict(slide_directory)) == 12


def test_require_training_scale_compares_with_largest_training_field():
    config = resolve_config([[1500, 1500]], **{"data.mpp": 1.0})
    require_training_scale(config, create_field(2900))
    require_training_scale(config, Frame(create_field(5000), mpp=0.5))
    with pytest.raises(UnreadableImageError, match=r"3\.3"):
        require_training_scale(config, create_field(5000))


def test_require_training_scale_accepts_mammogram_of_any_size():
    config = resolve_image_options(
        jbc.load_config(), [np.zeros((64, 64), np.uint8)], np.array([[64, 64]])
    )
    require_training_scale(config, create_field(2100, colour=(120, 120, 120)))


def test_require_training_scale_rejects_slide_without_recorded_size(slide_directory):
    slide_path = next(slide_directory.rglob("*.svs"))
    require_training_scale(jbc.load_config().with_values({"tiles.kind": "none"}), slide_path)
    with pytest.raises(UnreadableImageError, match=slide_path.name):
        require_training_scale(jbc.load_config(), slide_path)


def test_training_rejects_one_large_field_among_small_fields():
    sizes = [[460, 700]] * 9 + [[6000, 6000]]
    with pytest.raises(InputError, match=r"6000×6000.*tiles\.kind=tissue"):
        resolve_config(sizes)
    assert not resolve_config(sizes, **{"tiles.kind": "none"}).tiles.on
