import hashlib
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import jbc
from jbc.config.resolution import load_and_summarise
from jbc.runs.model_store import load_training_record
from jbc.runtime.fingerprints import compute_file_fingerprint
from jbc.splitting.partition import partition_dataset
from jbc.splitting.training_record import TrainingSetRecord
from tests.assertions import raises_input_error


@pytest.fixture
def breakhis(images, tmp_path):
    """Return a directory with BreaKHis-style images, and lists that leak 14-100 in fold 1."""
    (tmp_path / "images").mkdir()
    rows = []
    for path in sorted(images.rglob("*.png")):
        patient, number = int(path.parent.name[-3:]), int(path.stem)
        class_code = ("B_F", "M_DC", "B_TA", "M_LC")[patient % 4]
        name = f"SOB_{class_code}-14-{100 + patient}-{(40, 100, 100)[number]}-00{number}.png"
        (tmp_path / "images" / name).symlink_to(path)
        rows.append((name, patient, number))
    for fold in range(1, 6):
        lines = []
        for name, patient, number in rows:
            is_test = patient // 2 % 5 == fold - 1 and (patient, number) != (0, 0)
            lines.append(f"{name}|0|{fold}|{'test' if is_test else 'train'}")
        (tmp_path / f"dsfold{fold}.txt").write_text("\n".join(lines))
    return tmp_path


def test_official_folds_report_leakage_and_subgroup_metrics(breakhis, small_config):
    values = {"network.trunk": "none", "features.families": "glcm", "training.epochs": 0}
    config = small_config.with_values({**values, "split.official": str(breakhis)})
    run = jbc.train(breakhis / "images", config, out=breakhis / "run")
    assert run.details["data"]["leaks"] == {"1": ["14-100"]}
    assert "unseen" not in run.summary()
    assert "fold 1: 14-100" in (run.folder / "report.html").read_text()
    assert set(run.predictions.query("fold == 5")["patient"]) == {"14-108", "14-109"}

    is_correct = run.predictions["label"] == run.predictions["predicted"]
    at_40, ductal = (run.predictions["id"].str.contains(text) for text in ("-40-", "_DC"))
    assert run.metrics["magnification"]["40"]["accuracy"]["value"] == pytest.approx(
        is_correct[at_40].mean()
    )
    rate = pd.Series(is_correct[ductal]).groupby(run.predictions["patient"][ductal]).mean().mean()
    assert run.metrics["subtype"]["ductal_carcinoma"]["recognition_rate"]["value"] == pytest.approx(
        rate
    )

    (breakhis / "dsfold3.txt").write_text("SOB_B_F-14-100-40-000.png|40|3|train\n")
    with raises_input_error("incomplete_fold_list", "dsfold3.txt"):
        jbc.train(breakhis / "images", config, out=breakhis / "other")


@pytest.fixture(scope="module")
def anonymous_images(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("nameless")
    for path in images.rglob("*.png"):
        (directory / path.parts[-3]).mkdir(exist_ok=True)
        name = "".join(chr(97 + byte % 26) for byte in hashlib.md5(path.read_bytes()).digest())
        (directory / path.parts[-3] / f"{name}.png").symlink_to(path)
    return directory


def partition_source(source, config, **values):
    config = config.with_values(values)
    dataset, _ = load_and_summarise(source, config)
    dataset, splits = partition_dataset(
        dataset, config.split, config.data, config.seen, config.seed
    )
    return dataset, [[rows.tolist() for rows in split] for split in splits]


def test_partition_clusters_unknown_patients_unless_cases_are_independent(
    anonymous_images, small_config
):
    dataset, _ = partition_source(anonymous_images, small_config)
    assert dataset.split_unit == "appearance clusters"
    assert "--patient none" in dataset.notes[-1]
    assert 10 <= dataset.cases["patient"].nunique() <= 16
    other, _ = partition_source(anonymous_images, jbc.load_config("psownn"), seed=3)
    assert other.cases["patient"].equals(dataset.cases["patient"])
    single, _ = partition_source(anonymous_images, small_config, data={"patient_column": "none"})
    assert (single.split_unit, single.cases["patient"].nunique()) == ("images", 48)


def test_partition_tests_single_images_that_search_held_out(anonymous_images, small_config):
    files = sorted(anonymous_images.rglob("*.png"))
    hashes = [compute_file_fingerprint(file) for index, file in enumerate(files) if index % 5]
    dataset, [(_, _, test)] = partition_source(
        anonymous_images, small_config, seen={"cases": hashes}
    )
    assert [dataset.files[row] for row in test] == files[::5]
    assert dataset.split_unit == "images"


def test_exported_features_get_same_splits_as_images(anonymous_images, small_config, tmp_path):
    config = small_config.with_values({"features.families": "glcm", "split.folds": 3})
    table = jbc.extract_features(anonymous_images, config)
    assert (table["patient"] == "").all()
    table.to_csv(tmp_path / "features.csv", index=False)
    dataset, splits = partition_source(tmp_path / "features.csv", config)
    assert splits == partition_source(anonymous_images, config)[1]
    assert (dataset.cases["own_patient"] == "").all()


def test_partition_rejects_rotated_duplicate_across_predefined_split(
    anonymous_images, small_config, tmp_path
):
    for number, file in enumerate(sorted(anonymous_images.rglob("*.png"))):
        class_directory = tmp_path / ("train" if number % 4 else "test") / file.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / file.name).symlink_to(file)
    assert partition_source(tmp_path, small_config)[0].split_unit == "images"
    Image.open(file).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "test/benign/x.jpg")
    with raises_input_error("predefined_split_leakage", "1 patients", "x.jpg"):
        partition_source(tmp_path, small_config)


@pytest.mark.parametrize("run_name", ["format-1/bpbrw", "format-2/psownn"])
def test_old_training_record_matches_files_and_ids(run_name, images, small_config):
    run = Path(__file__).parent.parent / "runs/saved" / run_name
    splits, seen = pd.read_csv(run / "splits.csv"), load_training_record(run)
    dataset = load_and_summarise(images, small_config)[0]
    fitted_on = dataset.cases["patient"].isin(splits["patient"][splits["part"] != "test"])
    by_id = TrainingSetRecord(patients=seen.patients, matching_ids="same")
    assert by_id.find_overlap(dataset).seen.tolist() == fitted_on.tolist()
    # PNG bytes depend on the zlib version, so substitute the hashes that the run recorded.
    assert len(seen.cases) == fitted_on.sum()
    dataset.cases.loc[fitted_on, "fingerprint"] = list(seen.cases)
    assert seen.find_overlap(dataset).seen.tolist() == fitted_on.tolist()
