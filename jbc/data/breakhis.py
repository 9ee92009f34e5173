"""Read the BreaKHis data set (Spanhol et al. 2016) by parsing image file names.

The directory layout is not used for classes or patients, because it varies between copies.
"""

import re
from pathlib import Path

import pandas as pd

from jbc.data.dataset import DataOptions, Dataset
from jbc.data.labels import parse_split_name
from jbc.errors import InputError, format_truncated_list

SUBTYPES = {
    "A": "adenosis",
    "F": "fibroadenoma",
    "PT": "phyllodes_tumor",
    "TA": "tubular_adenoma",
    "DC": "ductal_carcinoma",
    "LC": "lobular_carcinoma",
    "MC": "mucinous_carcinoma",
    "PC": "papillary_carcinoma",
}
# Slide ids that differ only in the letter suffix (22549AB, 22549G) are treated as one patient.
BREAKHIS_FILE_NAME = re.compile(
    rf"SOB_(?P<malignancy>[BM])_(?P<subtype>{'|'.join(SUBTYPES)})"
    r"[-_](?P<year>\d+)[-_](?P<case>\d+)[A-Z]*[-_](?P<magnification>\d+)X?[-_]\d+",
    re.IGNORECASE,
)


def has_breakhis_names(images: list[Path]) -> bool:
    """Return whether any of `images` follows BreaKHis's naming convention."""
    return any(BREAKHIS_FILE_NAME.search(image.name) for image in images)


def parse_breakhis_patients(paths: pd.Series) -> pd.Series:
    """Return the patient id in each of `paths`, or NaN for a non-BreaKHis file name."""
    candidates = paths[paths.str.contains("SOB_", case=False, regex=False)]
    fields = candidates.str.replace(r".*/", "", regex=True).str.extract(BREAKHIS_FILE_NAME)
    return (fields["year"] + "-" + fields["case"]).reindex(paths.index)


def add_breakhis_patients(dataset: Dataset) -> Dataset:
    """Return `dataset` with empty patient ids filled in from BreaKHis file names."""
    source_ids = dataset.cases["patient"]
    parsed_ids = parse_breakhis_patients(dataset.cases["path"]).fillna("")
    return dataset.assign(patient=source_ids.where(source_ids != "", parsed_ids))


def read_breakhis(root: Path, images: list[Path], options: DataOptions) -> Dataset:
    """Return one case per image, parsing class, patient and magnification from the file name."""
    unrecognized = [path for path in images if not BREAKHIS_FILE_NAME.search(path.name)]
    if unrecognized:
        raise InputError(
            f"{root} contains BreaKHis images, but these file names specify no patient or class: "
            f"{format_truncated_list(unrecognized)}. Move these files out of the directory, or "
            "use --pattern or a manifest.",
            code="invalid_breakhis_name",
        )
    fields = pd.Series([path.name for path in images]).str.extract(BREAKHIS_FILE_NAME)
    subtypes = fields["subtype"].str.upper().map(SUBTYPES)
    malignancy = fields["malignancy"].str.upper().map({"B": "benign", "M": "malignant"})
    paths = pd.Series([path.relative_to(root).as_posix() for path in images])
    cases = pd.DataFrame(
        {
            "id": paths,
            "path": paths,
            "patient": parse_breakhis_patients(paths),
            "label": subtypes if options.task == "subtype" else malignancy,
            "magnification": fields["magnification"].astype(int),
            "subtype": subtypes,
        }
    )
    top_directories = paths.str.split("/").str[0]
    subsets = top_directories.map(
        {name: parse_split_name(name) for name in top_directories.unique()}
    )
    if (subsets != "").all():
        cases["part"] = subsets
    dataset = Dataset("BreaKHis $instances", cases, root, positive=SUBTYPES["DC"])
    dataset = dataset.add_note("The classes and the patients are taken from the file names.")
    return _select_magnifications(dataset, options.magnifications)


def _select_magnifications(dataset: Dataset, requested: tuple[int, ...]) -> Dataset:
    """Return the cases at the `requested` magnifications, or all cases if `requested` is empty."""
    if not requested:
        return dataset
    magnifications = dataset.cases["magnification"]
    missing = sorted(set(requested) - set(magnifications))
    if missing:
        raise InputError(
            f"{dataset.root} has no image at magnification {format_truncated_list(missing)}. "
            "Choose data.magnifications from "
            f"{format_truncated_list(sorted(set(magnifications)))}.",
            code="unknown_magnification",
        )
    return dataset.take(magnifications.isin(requested).to_numpy())
