"""Read the mammograms and the ground-truth lesion table of mini-MIAS (Suckling et al. 1994)."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import scipy
import skimage

from jbc.data.dataset import DataOptions, Dataset
from jbc.data.directories import read_class_directories
from jbc.errors import InputError, format_truncated_list
from jbc.io.images import open_image
from jbc.io.lesions import POSITION_COLUMNS, format_case_names

MIAS_FILE_NAME = re.compile(r"mdb\d{3}", re.IGNORECASE)
# The published table uses spaces, which a spreadsheet program may replace with another delimiter.
_DELIMITER = r'[ \t\xa0,;"]'
_POSITION = "".join(rf"{_DELIMITER}+(?P<{name}>[0-9]+(?:[.][0-9]+)?)" for name in POSITION_COLUMNS)
_TABLE_ROW = re.compile(
    rf"^{_DELIMITER}*(?P<film>mdb\d{{3}}){_DELIMITER}+(?P<tissue>[FGD])"
    rf"{_DELIMITER}+(?P<finding>[A-Z]{{4}})\b(?:{_DELIMITER}+(?P<severity>[BM])\b)?(?:{_POSITION})?",
    re.MULTILINE | re.IGNORECASE,
)
_MAX_TABLE_CHARACTERS = 2**20
_BREAST_MASK_STRIDE = 4


def find_ground_truth_table(root: Path, images: list[Path]) -> pd.DataFrame | None:
    """Return the first ground-truth table in `root` or in a directory of mini-MIAS `images`."""
    directories = {image.parent for image in images if MIAS_FILE_NAME.fullmatch(image.stem)}
    if not directories:
        return None
    files = [
        file
        for directory in [root, *sorted(directories)]
        for pattern in ("*.[tT][xX][tT]", "*.[cCtT][sS][vV]")
        for file in sorted(directory.glob(pattern))
    ]
    for file in files:
        table = _read_ground_truth_table(file)
        if table is not None:
            return table
    for file in files:
        if file.name.lower() == "info.txt":
            raise InputError(
                f"{file} has no rows such as 'mdb001 G CIRC B 535 425 197'. The file must be "
                "the ground-truth table of mini-MIAS, encoded as UTF-8.",
                code="invalid_mias_table",
            )
    return None


def _read_ground_truth_table(file: Path) -> pd.DataFrame | None:
    """Return the distinct mini-MIAS ground-truth rows in the text `file`, or None if none match."""
    # The rows are ASCII, so decoding errors can only affect the surrounding text.
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        text = stream.read(_MAX_TABLE_CHARACTERS).upper()
    matches = list(_TABLE_ROW.finditer(text))
    if not matches:
        return None
    table = pd.DataFrame([match.groupdict() for match in matches])
    table["film"] = table["film"].str.lower()
    table = table.astype(dict.fromkeys(POSITION_COLUMNS, float)).drop_duplicates()
    lesions = table.dropna()
    conflicts = lesions.index[lesions.duplicated(["film", *POSITION_COLUMNS], keep=False)]
    if len(conflicts):
        row_numbers = [text.count("\n", 0, matches[index].start()) + 1 for index in conflicts]
        raise InputError(
            f"{file} has conflicting entries for one lesion, in rows "
            f"{format_truncated_list(row_numbers)}.",
            code="conflicting_mias_rows",
        )
    return table


def read_mias(root: Path, images: list[Path], options: DataOptions) -> Dataset:
    """Return a data set with one crop per mini-MIAS lesion that has coordinates.

    Crops of normal tissue are added if `options` request the class "normal" or the task "abnormal".
    Without a ground-truth table, or with `options.pattern`, the cases are whole images.
    """
    table = find_ground_truth_table(root, images)
    if table is None or options.pattern:
        return _read_whole_images(root, images, options)
    paths = map_image_paths(root, images)
    table = table.assign(
        path=table["film"].map(paths),
        label=table["severity"].map({"B": "benign", "M": "malignant"}),
    )
    is_normal, has_file = table["finding"] == "NORM", table["path"].notna()
    is_located = ~is_normal & table["label"].notna() & (table["radius"] > 0)
    cases = table[is_located & has_file]
    if cases.empty:
        raise InputError(
            f"The ground-truth table ({len(table)} rows) has no lesion coordinates for any of "
            f"the {len(images)} images in {root}.",
            code="no_mias_lesions",
        )
    uses_normal_class = options.task == "abnormal" or "normal" in map(str.casefold, options.classes)
    if uses_normal_class and (is_normal & has_file).any():
        crops = _sample_normal_crops(root, table[is_normal & has_file], cases["radius"].to_numpy())
        cases = pd.concat([cases, crops])
    cases = cases.assign(id=format_case_names(cases), patient=cases["film"].map(get_mias_patient))
    cases = cases[["id", "path", "patient", "label", *POSITION_COLUMNS]].reset_index(drop=True)

    exclusions = {
        "lesions without coordinates": table["film"][~is_normal & ~is_located],
        "images in the ground-truth table that have no file": table["film"][~has_file],
        "images that the ground-truth table does not list": sorted(set(paths) - set(table["film"])),
    }
    notes = tuple(
        f"Excluded {category}: {format_truncated_list(dict.fromkeys(names))}."
        for category, names in exclusions.items()
        if len(names)
    )
    return Dataset("mini-MIAS crops", cases, root, origin="bottom-left", notes=notes)


def map_image_paths(root: Path, images: list[Path]) -> dict[str, str]:
    """Map each lowercase file stem in `images` to the first matching path, relative to `root`."""
    return {image.stem.lower(): image.relative_to(root).as_posix() for image in reversed(images)}


def get_mias_patient(stem: str) -> str:
    """Return the patient id of the image `stem`. Images 2k−1 and 2k are one patient's breasts."""
    even_number = 2 * math.ceil(int(stem[3:]) / 2)
    return f"mdb{even_number - 1:03}-{even_number:03}"


def _read_whole_images(root: Path, images: list[Path], options: DataOptions) -> Dataset:
    """Return a data set of uncropped `images`, with class directories and mini-MIAS patient ids."""
    dataset = read_class_directories(root, images, options)
    stems = [Path(path).stem for path in dataset.cases["path"]]
    patients = [
        get_mias_patient(stem) if MIAS_FILE_NAME.fullmatch(stem) and not patient else patient
        for stem, patient in zip(stems, dataset.cases["patient"], strict=True)
    ]
    return dataset.assign(patient=patients).add_note(
        "These mini-MIAS images are read without their ground-truth table (Info.txt), so no lesion "
        "is cropped."
    )


def _sample_normal_crops(root: Path, normal_rows: pd.DataFrame, radii: np.ndarray) -> pd.DataFrame:
    """Return a table of random crops inside the breast region of each image in `normal_rows`.

    The crop radii are sampled from the lesion `radii`, and there are about `len(radii)` crops.
    """
    crops: list[tuple[str, str, str, float, float, float]] = []
    stride = _BREAST_MASK_STRIDE
    for stem, path in zip(normal_rows["film"], normal_rows["path"], strict=True):
        try:
            image = open_image(root / path).convert("L")
        except InputError:  # The scan reports all unreadable files together.
            crops.append((stem, path, "normal", math.nan, math.nan, math.nan))
            continue
        # The rows are reversed because mini-MIAS's origin is at the bottom left.
        distances = _compute_boundary_distances(np.asarray(image)[::-stride, ::stride]) * stride
        # The seed is the image number, so that every run samples the same crops.
        rng = np.random.default_rng(int(stem[3:]))
        for radius in rng.choice(radii, math.ceil(len(radii) / len(normal_rows))):
            y, x = rng.choice(np.argwhere(distances >= min(radius, distances.max()))) * stride
            crops.append((stem, path, "normal", float(x), float(y), radius))
    columns = ["film", "path", "label", *POSITION_COLUMNS]
    return pd.DataFrame(crops, columns=columns).drop_duplicates()


def _compute_boundary_distances(image: np.ndarray) -> np.ndarray:
    """Return the distance transform of the breast, the largest bright region of `image`."""
    regions = scipy.ndimage.label(image >= skimage.filters.threshold_otsu(image) + 0.5)[0]
    breast = regions == np.bincount(regions[regions > 0], minlength=1).argmax()
    return scipy.ndimage.distance_transform_edt(np.pad(breast, 1))[1:-1, 1:-1]
