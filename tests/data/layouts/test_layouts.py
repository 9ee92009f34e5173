"""Directory trees and tables of known layout are read correctly, or get a correct suggestion."""

import gzip
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jbc.cli.config_flags import CONFIG_KEY_BY_FLAG
from jbc.data.csv.unlabelled import read_manifest_images
from jbc.data.dataset import DataOptions
from jbc.data.directories import read_class_directories
from jbc.data.labels import require_positive_class, resolve_classes
from jbc.data.layouts.patterns import match_pattern
from jbc.data.read import read_dataset
from jbc.errors import InputError
from tests.assertions import raises_input_error

CLASSES = ("benign", "malignant")
PATIENT_LABELS = [(f"{700 + 3 * number}", CLASSES[number % 2]) for number in range(12)]


def read_paths(names, **options):
    root = Path("/nowhere")
    return read_class_directories(root, [root / name for name in names], DataOptions(**options))


def parse_suggested_options(error):
    """Parse the command-line options in an ambiguity `error` into `DataOptions` keywords."""
    lines = [line for line in str(error).splitlines() if line.startswith("  --")]
    choices = []
    for flag, value in map(shlex.split, lines):
        key, value = value.split("=") if flag == "--set" else (CONFIG_KEY_BY_FLAG[flag[2:]], value)
        choices.append({key.removeprefix("data."): value})
    return choices


def is_same_partition(first, second):
    return list(pd.factorize(np.array(first))[0]) == list(pd.factorize(np.array(second))[0])


def create_empty_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@dataclass
class RandomCohort:
    """A random dataset with known labels, patients and splits."""

    rows: pd.DataFrame
    """One row per image."""
    image_attributes: list[str]
    """The columns of `rows` that vary among the images of one patient."""

    @classmethod
    def draw(cls, rng):
        def choose(*choices):
            return choices[rng.integers(len(choices))]

        classes = choose(
            CLASSES, ("0", "1"), ("Normal", "Cancer"), ("B", "M"), (*CLASSES, "normal")
        )
        id_format = choose(
            "P{:02}", "{}", "{:04}", "case-{}", "slide{}", "BR_{:03}", "H{}", "D1-{:04}", ""
        )
        patient_count = rng.integers(8, 25)
        first_id, id_step = choose(1, 1, 101, 9000), choose(1, 1, 7)
        mixed_fraction = choose(0, 0, 0.3, 1)
        splits = choose((), (), ("train", "test"), ("training_set", "val"))
        attributes = {
            "view": choose(("CC", "MLO"), ("LCC", "RCC", "LMLO", "RMLO"), ("axial", "sagittal")),
            "power": choose(("40X", "100X", "200X", "400X"), ("low", "high"), ("10", "20", "40")),
        }
        tile_format = choose("{}", "tile{}", "{:03}")
        attributes["tile"] = [tile_format.format(n) for n in range(rng.integers(2, 7))]
        names = list(rng.choice(list(attributes), rng.integers(1, 3), replace=False))
        images = pd.MultiIndex.from_product([attributes[name] for name in names], names=names)
        rows = []
        for number in range(patient_count):
            letters = "".join(rng.choice(list("GHJKQVWZ"), 6))
            patient = id_format.format(first_id + id_step * number) or letters
            has_mixed_labels = rng.random() < mixed_fraction
            base_class = number if number < 4 else rng.integers(6)
            for index, values in enumerate(images):
                offset = index + rng.integers(4) // 3
                class_index = base_class + offset if has_mixed_labels else base_class
                row = {"patient": patient, "label": classes[class_index % len(classes)]}
                if splits:
                    row["part"] = splits[number % 5 == 0]
                rows.append(row | dict(zip(names, values, strict=True)))
        # In some cohorts, a random 30% of the images are missing.
        is_present = rng.random(len(rows)) < choose(1, 1, 0.7)
        return cls(pd.DataFrame(rows)[is_present].reset_index(drop=True), names)

    def build_paths(self, rng, fields):
        """Return a path per image, with `fields` in random order as directories or name tokens."""
        fields = list(rng.permutation(fields))
        directories = fields[: rng.integers(len(fields) + 1)]
        if "label" in fields and "label" not in directories:
            directories.insert(rng.integers(len(directories) + 1), "label")
        if "part" in self.rows:
            directories.insert(rng.integers(2), "part")
        separators = rng.choice(["_", "_", "-", " ", "__", "."], len(fields))
        tokens = [
            f"{{{name}}}{separator}"
            for name, separator in zip(fields, separators, strict=True)
            if name not in directories
        ]
        stem = rng.choice(["", "img_"]) + "".join(tokens).rstrip("_- .") if tokens else "scan"
        template = "/".join([*(f"{{{name}}}" for name in directories), f"{stem}.png"])
        return [template.format(**row) for row in self.rows.to_dict("records")]

    def matches(self, dataset):
        """Return whether `dataset` has this cohort's labels, patient groups and splits."""
        cases, rows = dataset.cases, self.rows
        return (
            list(cases["label"]) == list(rows["label"])
            and is_same_partition(cases["patient"], rows["patient"])
            and is_same_partition(cases.get("part", [""]), rows.get("part", [""]))
        )


def check_inferred_or_suggested(cohort, read, example):
    """Assert that `read` recovers `cohort`, by default or with an option that its error suggests.

    Return whether no option was needed. `example` identifies the input in a failure message.
    """
    try:
        dataset = read()
    except InputError as error:
        interpretations = [read(**options) for options in parse_suggested_options(error)]
        assert any(map(cohort.matches, interpretations)), f"{example}\n{error}"
        return False
    assert cohort.matches(dataset), f"{example}\n{dataset.notes}"
    return True


def check_random_layout(seed):
    rng = np.random.default_rng(seed)
    cohort = RandomCohort.draw(rng)
    names = cohort.build_paths(rng, ["label", "patient", *cohort.image_attributes])
    return check_inferred_or_suggested(
        cohort, lambda **options: read_paths(names, **options), (seed, names[:3])
    )


def check_random_table(seed, root):
    rng = np.random.default_rng(seed)
    cohort = RandomCohort.draw(rng)
    rows, count = cohort.rows.rename(columns={"part": "split"}), len(cohort.rows)
    header = rng.choice(["patient", "Patient ID", "study_id", "slide", "CaseID", "anon_id", ""])
    if header:
        names = [f"files/{rng.bytes(5).hex()}.png" for _ in range(count)]
        rows = rows.rename(columns={"patient": header})
    else:
        names, rows = (
            cohort.build_paths(rng, ["patient", *cohort.image_attributes]),
            rows.drop(columns="patient"),
        )
    create_empty_files(root, names[:: max(1, count // 20)])
    patient_indices = pd.factorize(cohort.rows["patient"])[0]
    rows = rows.assign(
        **{rng.choice(["path", "image_name", "Datei"]): names},
        age=rng.integers(40, 80, count)[patient_indices],
        density=rng.choice(list("ABCD"), count)[patient_indices],
        machine_id=rng.integers(3, size=count)[patient_indices],
    )
    rows[rng.permutation(rows.columns)].to_csv(path := root / "list.csv", index=False)

    def read(**options):
        dataset = read_dataset(path, DataOptions(**options))
        assert list(dataset.cases["path"]) == names
        return dataset

    return check_inferred_or_suggested(cohort, read, (seed, rows.head(3).to_csv()))


def test_read_class_directories_infers_or_suggests_random_layouts():
    assert np.mean([check_random_layout(seed) for seed in range(80)]) > 0.6


def test_read_csv_infers_or_suggests_random_table_layouts(tmp_path):
    assert np.mean([check_random_table(seed, tmp_path / str(seed)) for seed in range(25)]) > 0.6


@pytest.mark.parametrize(
    "path_format",
    [
        "{label}/{patient}/{k}.png",
        "{label}/{patient}/{patient}_{view}_{k}.png",
        "{label}/20{k}X/{patient}/1.png",
        "{label}/{view}/{patient}.png",
        "{label}/{patient}{view}.png",
        "{label}/S{patient}_tile{k}.png",
        "{label}/{patient}_{view}/1.png",
        "{label}/{label}_{patient} ({k}).png",
        "{label}/TCGA-A{site}-A{patient}-01Z-00-DX1_{k}.png",
        "{label}/Mass-Training_P_{patient}_LEFT_{view}/1-1.png",
        "{label}/site{site}/P{patient}/{k}.png",
        "{label}/{patient}/{label}_{k}.png",
        "{label}/{label}{patient}-{k}.png",
        "{label}/tile{k}S{patient}.png",
        "{label}/{patient}[{k}].png",
        "{label}/X{patient}/{k}.png",
        "{label}/1.2.840.113.5.{patient}_{k}.png",
        "download/{label}/{patient}/{k}.png",
        "all/{label}_{patient}_{k}.png",
    ],
)
def test_read_class_directories_infers_unambiguous_layouts(path_format):
    rows = [
        {"patient": patient, "label": label, "k": k, "view": view, "site": int(patient) % 4}
        for patient, label in PATIENT_LABELS
        for k, view in enumerate(["CC", "MLO"])
    ]
    cases = read_paths([path_format.format(**row) for row in rows]).cases
    assert list(cases["label"]) == [row["label"] for row in rows]
    assert is_same_partition(cases["patient"], [row["patient"] for row in rows])


def test_numbered_directories_in_every_class_are_patients_only_above_minimum_count():
    def make_paths(count):
        return [f"{c}/{n}/{k}.png" for c in CLASSES for n in range(count) for k in range(12)]

    assert read_paths(make_paths(9)).cases["patient"].nunique() == 9
    with raises_input_error("ambiguous_path_patients", "--patient none"):
        read_paths(make_paths(5))


@pytest.mark.parametrize(
    ("path_format", "count"),
    [
        ("{label}/MRI_{patient:03}/1-{slice:03}.png", 12),
        ("{label}/S{patient}/{k}.png", 12),
        ("{label}/slide_{patient}/{k}.png", 4),
        ("{label}/{scheme}{patient}00{gap}{k}.png", 12),
        ("{label}/{prefix}S{patient}0{patient}_{k}.png", 12),
    ],
)
def test_read_class_directories_infers_or_suggests_patients_with_both_classes(path_format, count):
    rows = pd.DataFrame(
        {
            "patient": p,
            "label": CLASSES[c],
            "k": k,
            "slice": 40 * c + k,
            "prefix": "flip_" * (k % 2),
        }
        for p in range(1, count + 1)
        for c in (0, 1)
        for k in range(6)
    )
    parity = rows["patient"] % 2
    rows = rows.assign(scheme=np.take(["B", "H-19-"], parity), gap=np.take([*"_-"], parity))
    names = [path_format.format(**row) for row in rows.to_dict("records")]
    check_inferred_or_suggested(
        RandomCohort(rows, []), lambda **options: read_paths(names, **options), names[0]
    )


def test_read_class_directories_ignores_token_common_to_one_class():
    directories = [
        (part, label) for part in ("train", "test") for label in ("Cancer", "Non-Cancer")
    ]
    names = [f"{part}/{label}/{label}{n}.jpg" for part, label in directories for n in range(20)]
    assert set(read_paths(names).cases["patient"]) == {""}


def test_read_class_directories_suggests_grouping_augmented_copies():
    names = [f"{c}/{c} ({n}){end}.png" for c in CLASSES for n in range(9) for end in ("", "-flip")]
    with pytest.raises(InputError) as exception_info:
        read_paths(names)
    interpretations = [
        read_paths(names, **options).cases["patient"]
        for options in parse_suggested_options(exception_info.value)
    ]
    assert any(is_same_partition(patients, np.arange(36) // 2) for patients in interpretations)


def test_read_class_directories_infers_patient_level_above_class_level():
    names = [
        f"{p}/{c}/{p}_idx5_x{x}_y1_class{c}.png"
        for p, _ in PATIENT_LABELS
        for c in "01"
        for x in (1, 51)
    ]
    cases = read_paths(names).cases
    assert list(cases["patient"] + "/" + cases["label"]) == [name[:5] for name in names]


@pytest.mark.parametrize(
    "path_format",
    [
        "{n}",
        "{label} ({n})",
        "img_{n:03}",
        "{label[0]}{n:03}",
        "{hash}",
        "{uuid}",
        "IMG_{random}",
        "{n}_40x",
    ],
)
@pytest.mark.parametrize("parts", [[""], ["training_set/", "Test Images/"]])
def test_read_class_directories_ignores_restarting_counters_and_random_names(path_format, parts):
    rng = np.random.default_rng(0)
    names = [
        f"{part}{label}/{path_format}.png".format(
            n=n,
            label=label,
            hash=rng.bytes(4).hex(),
            uuid="-".join(rng.bytes(size).hex() for size in (4, 2, 2, 2, 6)),
            random=number,
        )
        for part in parts
        for label in CLASSES
        for n, number in enumerate(rng.choice(9000, 60, replace=False))
    ]
    cases = read_paths(names).cases
    assert (set(cases["patient"]), set(cases["label"])) == ({""}, set(CLASSES))
    assert set(cases.get("part", ["train", "test"])) == {"train", "test"}


def test_train_lists_candidate_patterns_with_class_and_patient_counts(cli, tmp_path):
    names = [
        f"data/{c}/b{n % 6}/{p}/{k}.png" for n, (p, c) in enumerate(PATIENT_LABELS) for k in "12"
    ]
    create_empty_files(tmp_path, names)
    result = cli("train", "data", "--out", "run")
    assert result.exit_code == 2 and not (tmp_path / "run").exists()
    for pattern, count in [("{patient}/*", 6), ("*/{patient}", 12)]:
        counts = f"2 classes (benign: 12, malignant: 12); {count} patients"
        assert f"--pattern '{{label}}/{pattern}/*'\n      {counts}" in result.output
    without_patients = read_dataset(tmp_path / "data", DataOptions(patient_column="none"))
    assert set(without_patients.cases["patient"]) == {""}


@pytest.mark.parametrize(
    ("pattern", "path", "fields"),
    [
        ("{label}/*/{patient}", "a/b/P1.png", {"label": "a", "patient": "P1"}),
        ("{site}/**/{patient}_*", "s/a/b/P1_2_3.png", {"site": "s", "patient": "P1"}),
        ("{patient}_*", "P1.png", {"patient": "P1"}),
        ("{patient+}_*", "A_B_3.png", {"patient": "A_B"}),
        ("{patient#}*.PNG", "P12T3.png", {"patient": "P12"}),
        ("{patient}-{patient}-*", "14-22-40.png", {"patient": "14-22"}),
        ("{patient}/{patient}_*", "7/7_1.png", {"patient": "7"}),
        ("{Label}\\**", "a/b/c.png", {"label": "a"}),
        ("{label}/*", "a/b/c.png", None),
        ("*_" * 30 + "{label}x", "_" * 200, None),
    ],
)
def test_match_pattern_extracts_fields(pattern, path, fields):
    assert match_pattern(pattern, pd.Series([path])).to_dict("index").get(0) == fields


@pytest.mark.parametrize(
    ("pattern", "code", "expected_value"),
    [
        ("{label}/{patinet}", "unknown_pattern_field", "'patient'"),
        ("{label}/{patient", "unmatched_brace", "{label}/{patient"),
        ("{label}/{patient}*", "unterminated_pattern_field", "{patient#}"),
    ],
)
def test_match_pattern_rejects_invalid_syntax(pattern, code, expected_value):
    with raises_input_error(code, expected_value):
        read_paths(["a/b.png"], pattern=pattern)


@pytest.mark.parametrize(
    ("pattern", "code", "expected_value"),
    [
        ("{label}/*/*", "pattern_mismatch", "{label}/*/*"),
        ("{part}/*", "invalid_split_name", "train, validation or test"),
    ],
)
def test_read_class_directories_rejects_pattern_that_does_not_apply(pattern, code, expected_value):
    with raises_input_error(code, expected_value):
        read_paths(["a/b.png"], pattern=pattern)


def test_pattern_extracts_sites_and_reports_unmatched_images():
    dataset = read_paths(["x/a/1.png", "y/b/2.png", "stray.png"], pattern="{site}/{label}/*")
    assert list(dataset.cases["site"]) == ["x", "y"]
    assert any("1 images" in note and "stray.png" in note for note in dataset.notes)


@pytest.mark.parametrize(
    ("names", "positive", "malignant"),
    [
        ("Cancer,NoCancer", "Cancer", "Cancer"),
        ("tumour,tumour-free", "tumour", ""),
        ("DCIS(+),DCIS(-)", "DCIS(+)", "DCIS(+)"),
        ("M,B,N", "M", "M"),
        ("0_malignant,1_benign", "0_malignant", "0_malignant"),
        ("carcinoma,fibroadenoma", "carcinoma", "carcinoma"),
        ("normal,benign,InSitu,invasive", "invasive", "InSitu,invasive"),
        ("nodule,normal", "nodule", ""),
        ("class1,class0", "class1", ""),
        ("yes,no", "yes", ""),
        ("1,2", "", ""),
        ("0,1,2", "", ""),
        ("M,F", "", ""),
        ("luminal,triple negative", "", ""),
    ],
)
def test_resolve_classes_infers_positive_class_or_suggests_options(names, positive, malignant):
    dataset = read_paths([f"{name}/x.png" for name in names.split(",")])
    resolved = resolve_classes(dataset, DataOptions())
    assert (resolved.positive, ",".join(resolved.malignant)) == (positive, malignant)
    if not positive:
        with pytest.raises(InputError) as exception_info:
            require_positive_class(resolved)
        resolutions = [
            resolve_classes(dataset, DataOptions(**choice))
            for choice in parse_suggested_options(exception_info.value)
        ]
        assert {choice.classes[-1] for choice in resolutions} == set(names.split(","))


@pytest.fixture
def read_rows(tmp_path):
    """Return a function that writes rows to a CSV file and reads it as a dataset."""

    def read(rows, **options):
        pd.DataFrame(rows).to_csv(tmp_path / "list.csv", index=False)
        return read_dataset(tmp_path / "list.csv", DataOptions(**options))

    return read


def make_feature_rows(count, columns=3, name="f"):
    values = np.random.default_rng(0).normal(size=(count, columns)).round(3)
    return pd.DataFrame(values).add_prefix(name).assign(label=np.resize(CLASSES, count))


@pytest.mark.parametrize(
    ("path_format", "template"),
    [
        ("scans/{woman}/{image_id}.dcm", "scans/{woman}/{image_id}.dcm"),
        ("{image_id}_6c{woman}_MG.dcm", "{image_id}_*.dcm"),
        ("png/{woman}_{image_id}.png", "png/{woman}_{image_id}.png"),
        ("case{image_id}.png", "case{image_id}.png"),
    ],
)
def test_read_csv_suggests_path_template_instead_of_reading_features(
    read_rows, tmp_path, path_format, template
):
    rows = [
        {"woman": p, "image_id": f"0{p}{k}", "label": c, "biopsy": k}
        for p, c in PATIENT_LABELS
        for k in (0, 1)
    ]
    with raises_input_error("missing_image_column", "'image_id'", "--path"):
        read_rows(rows)
    create_empty_files(tmp_path, names := [path_format.format(**row) for row in rows])
    with raises_input_error("ambiguous_image_column") as exception_info:
        read_rows(rows)
    assert parse_suggested_options(exception_info.value) == [
        {"path": template},
        {"csv": "features"},
    ]
    assert list(read_rows(rows, path=template, patient_column="woman").cases["path"]) == names
    manifest_images = read_manifest_images(tmp_path / "list.csv", template=template)
    assert manifest_images == [tmp_path / name for name in names]


def test_read_csv_rejects_ids_of_image_directories_as_feature_table(read_rows, tmp_path):
    create_empty_files(tmp_path, [f"scans/{p}/a/{k}.dcm" for p, _ in PATIENT_LABELS for k in "12"])
    with raises_input_error("missing_image_column", "'ID1'"):
        read_rows([{"ID1": p, "label": c, "age": 50 + int(p) % 7} for p, c in PATIENT_LABELS])


def test_read_csv_ignores_file_numbers_that_restart_per_split(read_rows, tmp_path):
    names = [f"{part}/{c}{n}.png" for part in ("train", "test") for n in range(9) for c in "bm"]
    create_empty_files(tmp_path, names)
    assert set(read_rows({"path": names, "label": np.resize(CLASSES, 36)}).cases["patient"]) == {""}


def test_read_csv_detects_image_column_by_its_values(read_rows, tmp_path):
    create_empty_files(tmp_path, names := [f"{n}.png" for n in range(12)])
    rows = make_feature_rows(12, 12, "blood_").assign(Aufnahme=names, mask=names[::-1], x=5, y=7)
    assert list(read_rows(rows).cases["path"]) == names
    with raises_input_error("ambiguous_image_column") as exception_info:
        read_rows(make_feature_rows(12, 64).assign(file=names))
    assert parse_suggested_options(exception_info.value) == [{"path": "file"}, {"csv": "features"}]
    assert read_rows(make_feature_rows(12, 64).assign(path=names, split_group="a")).table.shape == (
        12,
        64,
    )
    assert read_rows(make_feature_rows(12, 64).assign(path="gone.png")).table.shape == (12, 64)


def test_read_csv_excludes_positions_and_reports_near_label_proxy(read_rows):
    rng = np.random.default_rng(1)
    excluded_columns = [
        "x",
        "y",
        "tile_row",
        "tile_col",
        "xmin",
        "ymin",
        "mpp",
        "slide",
        "mask",
        "x1",
    ]
    rows = make_feature_rows(40).assign(
        **{name: rng.random(40).round(3) for name in excluded_columns}, site=3
    )
    rows["biopsy"] = (rows["label"] == "malignant") | (rows.index < 4)
    dataset = read_rows(rows.astype({"biopsy": int}))
    assert dataset.columns == ("f0", "f1", "f2", "x1", "biopsy")
    assert set(dataset.cases["site"]) == {"3"}
    assert ": biopsy (AUC 0.95)." in "".join(dataset.notes)


def test_read_csv_does_not_infer_patients_from_clinical_columns(read_rows):
    rng = np.random.default_rng(0)
    rows = make_feature_rows(200).assign(
        age=rng.integers(40, 80, 200),
        site_id=rng.integers(9, size=200),
        birads=np.resize(["2", "4a", "3", "4b", "1", "5"], 200),
        subtype=np.resize(["adenosis", "ductal carcinoma", "cyst", "lobular carcinoma"], 200),
        nuclei=rng.integers(8, size=200) + np.resize([0, 7], 200),
    )
    assert set(read_rows(rows).cases["patient"]) == {""}


def test_read_csv_reports_grouping_coarser_than_patient_column(read_rows):
    patient_ids = np.tile([patient for patient, _ in PATIENT_LABELS], 2)
    breasts = [
        f"{patient_id}_{side}"
        for patient_id, side in zip(patient_ids, np.repeat([*"LR"], 12), strict=True)
    ]
    for rows, choice in [
        (make_feature_rows(24).assign(case=breasts), "case:{patient}_*"),
        (make_feature_rows(24).assign(case=range(24), anon_id=patient_ids), "anon_id"),
    ]:
        with raises_input_error("ambiguous_patient_column") as exception_info:
            read_rows(rows)
        assert [
            options["patient_column"] for options in parse_suggested_options(exception_info.value)
        ] == ["case", choice, "none"]
        assert list(read_rows(rows, patient_column=choice).cases["patient"]) == list(patient_ids)
    placeholder = make_feature_rows(24).assign(patient="anon7", study_id=patient_ids)
    assert list(read_rows(placeholder).cases["patient"]) == list(patient_ids)


@pytest.mark.parametrize(
    ("header", "path_format", "extra_columns"),
    [
        ("site_patient_id", "{woman}", {}),
        ("Patienten-Nr", "{woman}", {}),
        ("folder", "A{woman}", {}),
        ("Kennung", "{woman}0713", {}),
        ("tile", "S{woman}_{row}", {}),
        ("", "S{woman}_{row}", {}),
        ("empi", "{woman}", {"study_id": range(48)}),
        ("woman", "{woman}", {"case": range(48)}),
    ],
)
def test_read_csv_infers_or_suggests_ids_under_nonstandard_headers(
    read_rows, header, path_format, extra_columns
):
    patient_ids = np.random.default_rng(0).permutation(np.arange(48) % 12) * 7 + 100
    ids = [path_format.format(woman=woman, row=row) for row, woman in enumerate(patient_ids)]
    rows = make_feature_rows(48).assign(label=np.take(CLASSES, patient_ids % 2), **extra_columns)
    rows.insert(0, header, ids)
    try:
        interpretations = [read_rows(rows)]
    except InputError as error:
        interpretations = [read_rows(rows, **choice) for choice in parse_suggested_options(error)]
    assert any(
        is_same_partition(choice.cases["patient"], patient_ids) for choice in interpretations
    )


def test_read_csv_does_not_infer_patients_from_ages_or_dates(read_rows):
    patient_ids = np.arange(48) // 4
    patient_attributes = {"Alter": 40 + patient_ids * 17 % 31, "age of patient": 40 + patient_ids}
    for header in ("patient", "study_id"):
        dataset = read_rows(
            make_feature_rows(48).assign(**{header: patient_ids}, **patient_attributes)
        )
        assert is_same_partition(dataset.cases["patient"], patient_ids) and {
            *patient_attributes
        } < {*dataset.columns}
    days = [f"{1 + row % 19:02}.03.2021" for row in range(48)]
    assert set(read_rows(make_feature_rows(48).assign(Datum=days)).cases["patient"]) == {""}


def test_read_class_directories_suggests_pattern_for_mixed_separators():
    names = [
        f"{c}/{p}{'_- '[n % 3]}{k}.png"
        for n, (p, c) in enumerate(PATIENT_LABELS)
        for k in range(1, 4)
    ]
    cases = read_paths(names, pattern="{label}/{patient}?*").cases
    assert list(cases["patient"]) == [patient for patient, _ in PATIENT_LABELS for _ in range(3)]
    with raises_input_error("ambiguous_path_patients", "{label}/{patient}?*"):
        read_paths(names)


@pytest.mark.parametrize("path_format", ["IMG_202103{k:02}_{n}", "{n}_{age}"])
def test_read_class_directories_does_not_infer_patients_from_dates_or_ages(path_format):
    numbers = enumerate(np.random.default_rng(0).integers(10, 28, 120))
    names = [f"{CLASSES[n % 2]}/{path_format}.png".format(n=n, k=k, age=40 + k) for n, k in numbers]
    with raises_input_error("ambiguous_path_patients", "--pattern '{label}/*'"):
        read_paths(names)


def test_read_csv_detects_crop_paths_and_numeric_file_keys(read_rows, tmp_path):
    rows = pd.DataFrame({"nr": range(1, 13), "label": CLASSES * 6, "size": [11, 14, 12] * 4})
    create_empty_files(tmp_path, names := [f"crops/{n:03}.png" for n in rows["nr"]])
    assert list(read_rows(rows.assign(roi_path=names)).cases["path"]) == names
    with raises_input_error("missing_image_column", "'nr'"):
        read_rows(rows)


def test_read_csv_preserves_subtype_and_magnification_of_embedding_table(read_rows):
    rows = make_feature_rows(8).assign(
        split_group="a", subtype=[*"wxyz"] * 2, magnification=[40, 100] * 4
    )
    cases = read_rows(rows, task="subtype", magnifications=(100,)).cases
    assert list(cases["label"]) == [*"xzxz"]


def test_read_csv_reads_placeholder_ids_as_split_groups(read_rows):
    for columns in (
        {"patient": ["unknown-1", "unknown-1", "P7"]},
        {"patient": ["", "", "P7"], "split_group": ["unknown-1", "unknown-1", ""]},
    ):
        cases = read_rows(make_feature_rows(3).assign(**columns)).cases
        assert list(cases["patient"]) == ["", "", "P7"]
        assert list(cases["split_group"]) == ["unknown-1", "unknown-1", ""]


def test_read_csv_suggests_label_columns_in_order_of_likelihood(read_rows):
    with raises_input_error("ambiguous_label_column") as exception_info:
        read_rows({"side": [*"LRLR"], "has cancer": [0, 0, 1, 1], "size": [0.5, None, 2, 3]})
    assert parse_suggested_options(exception_info.value) == [
        {"label_column": "has cancer"},
        {"label_column": "side"},
    ]


def test_read_dataset_reads_xlsx_and_gzip_and_rejects_truncated_files(read_rows, tmp_path):
    rows = make_feature_rows(4).assign(patient=["007", "7", "8", "9"])
    expected, text = read_rows(rows), (tmp_path / "list.csv").read_bytes()
    rows.to_excel(tmp_path / "a.xlsx", startrow=2, index=False)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(text))
    for file_name, code in (("a.xlsx", "corrupt_workbook"), ("a.csv.gz", "corrupt_gzip")):
        path = tmp_path / file_name
        dataset = read_dataset(path, DataOptions())
        pd.testing.assert_frame_equal(dataset.cases, expected.cases)
        np.testing.assert_array_equal(dataset.table, expected.table)
        path.write_bytes(path.read_bytes()[:-30])
        with raises_input_error(code, file_name):
            read_dataset(path, DataOptions())


@pytest.mark.parametrize(
    ("name", "classes", "patients"),
    [
        ("busi", 3, 0),
        ("bach", 4, 0),
        ("bach/manifest.csv", 2, 0),
        ("bus-uclm/manifest.csv", 3, 19),
        ("mri", 2, 0),
    ],
)
def test_read_dataset_infers_layout_of_public_datasets(real_data, name, classes, patients):
    dataset = resolve_classes(read_dataset(real_data / name, DataOptions()), DataOptions())
    assert len(dataset.classes) == classes and dataset.positive in dataset.malignant
    assert len(set(dataset.cases["patient"]) - {""}) == patients
