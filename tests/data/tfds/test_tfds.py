"""Reading of prepared TFDS datasets, and jbc's builders for BreaKHis and mini-MIAS."""

import io
import shutil
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from jbc.data.dataset import DataOptions
from jbc.data.read import is_breakhis, read_dataset
from jbc.io.images import open_image
from tests.assertions import raises_input_error

tfds = pytest.importorskip("tensorflow_datasets")
F = tfds.features
MIAS_ANNOTATIONS = (
    "mdb001 G CIRC B 20 9 5\nmdb001 G MISC M 9 20 7\nmdb002 F NORM\nmdb003 D CALC M *NOTE 3*\n"
)


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("JBC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "tfds"


def generate_pixels(seed):
    return np.random.default_rng(seed).integers(0, 256, (40, 40), np.uint8)


def encode_png(array):
    Image.fromarray(array).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def read_source(name, **options):
    return read_dataset(Path(name), DataOptions(**options))


def prepare(
    data_directory,
    features,
    splits,
    *,
    name="mine",
    keys=None,
    config=None,
    file_format="array_record",
):
    """Prepare a user-defined dataset with `GeneratorBasedBuilder`, and return its directory."""

    class CustomBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.2.0")
        BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=config)] if config else []

        def _info(self):
            features_dict = F.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=features_dict, supervised_keys=keys)

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(rows) for split, rows in splits.items()}

        def _generate_examples(self, rows):
            yield from enumerate(rows)

    CustomBuilder.name = name
    (
        builder := CustomBuilder(data_dir=data_directory, file_format=file_format)
    ).download_and_prepare()
    return Path(builder.data_dir)


def prepare_scans(data_directory, **options):
    features = {
        "scan": F.Image(),
        "mask": F.Image(),
        "grade": F.ClassLabel(names=["low", "high"]),
        "view": F.ClassLabel(num_classes=2),
        "meta": {"patient_id": np.int64},
    }
    rows = [
        {
            "scan": encode_png(generate_pixels(n)),
            "mask": encode_png(generate_pixels(99)),
            "grade": n % 2,
            "view": 0,
        }
        | {"meta": {"patient_id": n}}
        for n in range(8)
    ]
    rows[7]["grade"] = -1
    splits = {"train": rows[:3], "val": rows[3:4], "test": rows[4:6] + rows[7:], "extra": rows[6:7]}
    return prepare(data_directory, features, splits, keys=("scan", "grade"), **options)


def assert_scans_match(dataset):
    cases = dataset.cases.assign(file=dataset.files).sort_values("patient")
    assert list(cases["patient"]) == list("012345")
    assert list(cases["label"]) == 3 * ["low", "high"]
    assert list(cases["part"]) == [*3 * ["train"], "validation", "test", "test"]
    assert [file.read_bytes() for file in cases["file"]] == [
        encode_png(generate_pixels(n)) for n in range(6)
    ]


def test_builders_give_same_cases_as_source_directories(data_directory, capsys):
    with raises_input_error("tfds_download_missing", Path("downloads/manual"), "BreaKHis"):
        read_source("tfds:breakhis")
    slides, mammograms = (
        data_directory / "downloads/manual" / name for name in ("BreaKHis_v1", "all-mias")
    )
    (slides / "deep").mkdir(parents=True)
    mammograms.mkdir()
    for seed, name in enumerate(["B_A-14-1AB-40-001", "B_A-14-1G-100-001", "M_DC-14-2-100-007"]):
        (slides / f"deep/SOB_{name}.png").write_bytes(encode_png(generate_pixels(seed)))
    for seed, name in enumerate(["mdb001.pgm", "mdb002.png", "mdb003.pgm"]):
        Image.fromarray(generate_pixels(seed)).save(mammograms / name)
    (mammograms / "Info.txt").write_text(MIAS_ANNOTATIONS)
    for name, directory, options in [
        ("tfds:breakhis", slides, {}),
        ("tfds:BreaKHis:1.*.*", slides, {"task": "subtype", "magnifications": [100]}),
        ("tfds:mini_mias", mammograms, {}),
        ("tfds:mini-MIAS", mammograms, {"task": "abnormal"}),
    ]:
        actual, expected = read_source(name, **options), read_source(directory, **options)
        pd.testing.assert_frame_equal(actual.cases, expected.cases)
        assert actual.notes == expected.notes
        for first, second in zip(actual.image_refs, expected.image_refs, strict=True):
            assert open_image(first).tobytes() == open_image(second).tobytes()
    assert is_breakhis(Path("tfds:breakhis"), DataOptions())
    assert not is_breakhis(Path("tfds:mini_mias"), DataOptions())
    assert not capsys.readouterr().out
    assert "tensorflow" not in sys.modules

    first, normal, unlocated = tfds.data_source("mini_mias", data_dir=data_directory, split="train")
    assert [mammogram["label"] for mammogram in (first, normal, unlocated)] == [2, 0, 2]
    assert list(first["lesions"]["radius"]) == [5, 7]
    np.testing.assert_array_equal(first["image"][..., 0], generate_pixels(0))


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_read_tfds_preserves_labels_patients_and_splits(data_directory, file_format):
    prepare_scans(data_directory, config="small", file_format=file_format)
    for name in ("tfds:mine", "tfds:mine/small", "tfds:mine/small:1.2.0"):
        assert_scans_match(dataset := read_source(name))
    assert "extra" in dataset.notes[-1]
    assert set(read_source("tfds:mine", label_column="view").cases["label"]) == {"0"}
    with raises_input_error("tfds_not_prepared", "mine/small:1.2.0"):
        read_source("tfds:mine/large")


def test_read_tfds_reads_tfrecords_and_reports_truncated_shard(data_directory):
    from array_record.python.array_record_module import ArrayRecordReader

    directory = prepare_scans(data_directory)
    for shard in list(directory.glob("*.array_record-*")):
        records = ArrayRecordReader(str(shard)).read_all()
        framed = (struct.pack("<QI", len(record), 0) + record + bytes(4) for record in records)
        shard.write_bytes(b"".join(framed))
        shard = shard.rename(shard.with_name(shard.name.replace("array_record", "tfrecord")))
    info = directory / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    assert_scans_match(read_source("tfds:mine"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with raises_input_error("corrupt_tfds_shard", shard.name):
        read_source("tfds:mine")


def test_export_images_reuses_intact_cache_and_rebuilds_corrupt_cache(data_directory):
    prepare_scans(data_directory)
    root = (dataset := read_source("tfds:mine")).root
    modification_time = dataset.files[1].stat().st_mtime_ns
    assert read_source("tfds:mine").files[1].stat().st_mtime_ns == modification_time
    for corrupt in [
        lambda: dataset.files[0].write_bytes(b"half"),
        (root.parent / "index.json").unlink,
        lambda: shutil.rmtree(root / "test"),
    ]:
        corrupt()
        with ThreadPoolExecutor(2) as pool:
            for reloaded in pool.map(read_source, 2 * ["tfds:mine"]):
                assert_scans_match(reloaded)


def test_read_tfds_reads_cbis_ddsm_configs(data_directory):
    name, image = "curated_breast_imaging_ddsm", encode_png(generate_pixels(0))
    mammograms = [
        {"id": f"s{n}/x", "patient": f"P_{n}", "image": image, "view": 0, "breast": 1}
        | {
            "abnormalities": [
                {"id": 1, "mask": image, "pathology": pathology} for pathology in pathologies
            ]
        }
        for n, pathologies in enumerate([[0], [0, 2], [1, 0]])
    ]
    features = tfds.builder(f"{name}/original-mass", data_dir=data_directory).info.features
    lesion = {
        key: features["abnormalities"].feature[key] for key in mammograms[0]["abnormalities"][0]
    }
    features = {**features, "abnormalities": F.Sequence(lesion)}
    prepare(data_directory, features, {"train": mammograms}, name=name, config="original-mass")
    cases = read_source(f"tfds:{name}/original-mass").cases.sort_values("patient")
    assert list(cases["label"]) == ["BENIGN", "MALIGNANT", "BENIGN"]
    assert list(cases["patient"]) == ["P_0", "P_1", "P_2"]

    features = dict(tfds.builder(f"{name}/patches", data_dir=data_directory).info.features)
    rows = [{"id": f"s{n // 2}/x/background_{n}", "image": image, "label": n} for n in range(4)]
    prepare(data_directory, features, {"train": rows}, name=name, config="patches")
    cases = read_source(f"tfds:{name}/patches").cases.sort_values("id")
    assert list(cases["patient"]) == ["s0", "s0", "s1", "s1"]
    assert cases["label"].iloc[0] == "BACKGROUND"


def test_read_tfds_reads_patch_camelyon(data_directory):
    features = dict(tfds.builder("patch_camelyon", data_dir=data_directory).info.features)
    splits = {
        split: [{"id": f"{split}_0", "image": encode_png(generate_pixels(0)), "label": 1}]
        for split in ("train", "test")
    }
    with raises_input_error("tfds_not_prepared", "patch_camelyon"):
        read_source("tfds:patch_camelyon")
    prepare(data_directory, features, splits, name="patch_camelyon", keys=("image", "label"))
    cases = read_source("tfds:patch_camelyon").cases.sort_values("id")
    assert cases[["id", "label", "patient", "part"]].to_numpy().tolist() == [
        ["test_0", "1", "", "test"],
        ["train_0", "1", "", "train"],
    ]


def test_read_tfds_reads_float_images_and_integer_labels(data_directory):
    image = (generate_pixels(0) / np.float32(255))[..., None]
    features = {"x": F.Image(shape=(None, None, 1), dtype=np.float32), "y": np.int64}
    packed = encode_png(image.view(np.uint8))
    with pytest.MonkeyPatch.context() as patch:  # The float encoder requires TensorFlow.
        patch.setattr(features["x"], "encode_example", lambda _: packed)
        prepare(data_directory, features, {"train": [{"x": image, "y": 3}]}, keys=("x", "y"))
    dataset = read_source("tfds:mine")
    assert list(dataset.cases["label"]) == ["3"]
    np.testing.assert_array_equal(
        np.asarray(open_image(dataset.image_refs[0]))[..., 0], generate_pixels(0)
    )


def test_read_tfds_rejects_unusable_datasets(data_directory, monkeypatch):
    prepare(data_directory, {"text": F.Text()}, {"train": [{"text": "a"}]})
    with raises_input_error("ambiguous_image_feature", "text"):
        read_source("tfds:mine")
    with raises_input_error("invalid_tfds_name", "../mine"):
        read_source("tfds:../mine")
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with raises_input_error("missing_dependency", "tfds"):
        read_source("tfds:mine")
