"""The `Dataset` that every source is loaded into, and the options that control the loading."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, StrEnum, auto
from functools import cached_property
from pathlib import Path
from string import Template
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field, field_validator

from jbc.data.bags import CASE_INDEX, Bag, CaseRef, list_bag_rows
from jbc.io.frames import MPP_RANGE
from jbc.io.lesions import ImageRef, Origin, build_image_refs
from jbc.io.mask_syntax import MaskValue, parse_mask_values
from jbc.options import Options
from jbc.runtime.ragged import RaggedArray

FINDINGS = ("benign", "malignant")
"""The names of the finding columns, with the values 1 (present), 0 (absent) and -1 (unknown)."""
MASKS = "mask_files"
"""The name of the column that contains a tuple of ground-truth mask paths for each image.

The column is absent if no image has a mask.
"""
EVALUATION_MASKS = "unlearnt_mask_files"
"""The column that replaces `MASKS` if the masks are used only to evaluate heatmaps."""
SOURCE = "source"
"""The name of the column that contains each instance's `ImageRef`, overriding the column `path`.

An `ImageRef` may refer to an image in memory.
"""
DECODING_MARKER = "+"
"""The separator in a fingerprint between the content hash and the suffix of decoding settings."""


class DataOptions(Options):
    """The `[data]` table of a config, which controls how a source is read."""

    builtin: Literal["auto", "synthetic", "wisconsin"] = Field(
        "auto",
        description="The built-in data set to use without DATA; auto is the command's default.",
    )
    classes: tuple[str, ...] = Field(
        (), description="The classes to include. Empty includes all classes."
    )
    positive: str = Field("", description="The positive class, whose probability is the score.")
    task: Literal["binary", "subtype", "abnormal", "masks"] = Field(
        "binary",
        description="The prediction task: binary uses the data's classes unchanged; subtype uses "
        "BreaKHis's eight subtypes; "
        "abnormal merges every class except normal; masks trains segmentation only.",
    )
    origin: Literal["auto", "top-left", "bottom-left"] = Field(
        "auto", description="The origin of a manifest's x,y coordinates; auto is top-left."
    )
    glcm_before_resizing: bool = Field(
        False, description="Compute the GLCM at the original resolution of each image or crop."
    )
    skip_unreadable: bool = Field(
        False, description="Exclude unreadable files, and list them in the run's notes."
    )
    bits: Literal["auto", "each", 8, 9, 10, 11, 12, 13, 14, 15, 16] = Field(
        "auto",
        description="The bit depth of 16-bit images that declare no depth. The value auto infers "
        "one depth for the data set; the value each infers a depth per image.",
    )
    dicom_as_stored: bool = Field(
        False, description="Keep DICOM padding, and never rescale a frame that has no window."
    )
    burnt_in_pictures: bool = Field(
        False,
        description="Write images to the run directory even if they may contain burnt-in text.",
    )
    mpp: Literal[0] | Annotated[float, Field(ge=MPP_RANGE[0], le=MPP_RANGE[1])] = Field(
        0,
        description="Microns per pixel of images that declare no scale; 0 estimates the scale "
        "from the size of nuclei.",
    )
    header_patients: bool = Field(True, description="Read patient ids from DICOM headers.")
    magnifications: tuple[int, ...] = Field(
        (), description="The BreaKHis magnifications to include. Empty includes all magnifications."
    )
    csv: Literal["auto", "manifest", "features"] = Field(
        "auto", description="Whether a CSV file is a manifest of images or a feature table."
    )
    pattern: str = Field(
        "",
        description="The pattern that parses fields from image paths, as in {label}/*/{patient}/*.",
    )
    path: str = Field(
        "", description="A table's column of image paths, or a template such as img/{id}.png."
    )
    mask: str = Field(
        "",
        description="A table's column of mask paths, a template such as masks/{stem}.png, a "
        "directory of masks, or none. Empty detects the masks automatically.",
    )
    mask_values: Annotated[tuple[MaskValue, ...], BeforeValidator(parse_mask_values)] = Field(
        (),
        description="The foreground values of a mask, or colours such as #ff0000. Empty selects "
        "every non-zero value, and raises an error if the foreground is ambiguous.",
    )
    label_column: str = Field("", description="A table's column of labels.")
    patient_column: str = Field(
        "", description="A table's column of patient ids; none treats the rows as independent."
    )
    bag_column: str = Field(
        "",
        description="A table's columns that identify each row's bag; or folder, patient or none. "
        "Empty uses a column named slide.",
    )
    laterality_column: str = Field(
        "",
        description="A table's column of the breast (L, R or B) that each row labels. Empty "
        "detects the column; none assigns the images of both breasts to a row.",
    )
    join_phases: bool = Field(
        True,
        description="Combine the files or series of a DCE study into one case with a shared "
        "intensity window.",
    )
    site_column: str = Field("", description="A table's column of hospitals or scanners.")
    with_columns: tuple[str, ...] = Field(
        (), max_length=200, description="A table's clinical covariates to train on, such as age."
    )
    by_columns: tuple[str, ...] = Field(
        (), description="A table's columns that define subgroups; by default with_columns."
    )
    ignore_columns: tuple[str, ...] = Field((), description="CSV columns that are not features.")

    @property
    def has_independent_cases(self) -> bool:
        """Whether `--patient none` declares that no two cases share a patient."""
        return self.patient_column.casefold() == "none"

    @property
    def bags_disabled(self) -> bool:
        return self.bag_column.casefold() == "none"

    @property
    def masks_disabled(self) -> bool:
        return self.mask.casefold() == "none"

    @property
    def bags_requested(self) -> bool:
        """Whether `bag_column` or a `{bag}` field in `pattern` defines bags explicitly."""
        return not self.bags_disabled and bool(self.bag_column or "{bag" in self.pattern.casefold())

    @property
    def clinical_columns(self) -> tuple[str, ...]:
        """The covariates to train on, followed by the columns that define subgroups."""
        return *self.with_columns, *self.by_columns

    @field_validator("bits", "mpp", mode="before")
    @classmethod
    def _parse_integer(cls, value: object) -> object:
        """Return `value` as an int if it is a string of digits, which `Literal` would reject.

        Other values are returned unchanged.
        """
        return int(value) if isinstance(value, str) and value.isdecimal() else value


class InstanceType(StrEnum):
    """The storage type of a `Dataset`'s instances, which determines the encoding method."""

    IMAGE = auto()
    SLIDE = auto()
    """A whole-slide image."""
    ROW = auto()
    """A row of a feature table."""
    VECTOR_FILE = auto()
    """An HDF5 file of one slide's tile embeddings."""


class CaseType(StrEnum):
    """The type of a case, which is the unit that has one label and one predicted score."""

    IMAGE = auto()
    LESION = auto()
    SLIDE = auto()
    VOLUME = auto()
    BAG = auto()
    ROW = auto()

    @property
    def plural(self) -> str:
        """The plural noun for messages, such as "lesions"."""
        return f"{self.value}s"


class SplitUnit(Flag):
    """Flags for the sources of the group ids in the column `patient`.

    Cases with the same group id are always assigned to the same split.
    """

    PATIENT = auto()
    SPLIT_GROUP = auto()
    """A group of cases with the same value in the source's column `split_group`."""
    CASE = auto()
    """A case without a patient id, grouped with any duplicates of the case."""
    CLUSTER = auto()
    """An appearance cluster of cases without a patient id."""


class Nouns(NamedTuple):
    """The nouns by which messages refer to the contents of a data set."""

    instances: str
    """The plural noun for the instances, used in `Dataset.description`."""
    case: str
    """The singular noun for a case, used in the notes on splitting cases without a patient id."""
    cases: str
    """The plural noun for cases, used for split units and entries of the training-set record."""
    clusters: str
    """The plural noun for the appearance clusters."""


_VECTOR_CLUSTERS = "clusters of similar feature vectors"
_NOUNS = {
    InstanceType.IMAGE: Nouns("images", "image", "images", "appearance clusters"),
    InstanceType.SLIDE: Nouns("slides", "image", "images", "appearance clusters"),
    InstanceType.ROW: Nouns("rows", "row", "rows", _VECTOR_CLUSTERS),
    InstanceType.VECTOR_FILE: Nouns("slides' vectors", "bag", "rows", _VECTOR_CLUSTERS),
}
_DEFAULT_CASE_TYPES = {
    InstanceType.IMAGE: CaseType.IMAGE,
    InstanceType.SLIDE: CaseType.SLIDE,
    InstanceType.ROW: CaseType.ROW,
    InstanceType.VECTOR_FILE: CaseType.SLIDE,
}


@dataclass(frozen=True)
class Dataset:
    """A table of `cases`, each of which has one or more rows in the table `instances`.

    A case has one label and one score. An instance is one image, file or feature row, and a
    single image is a bag of one instance. Both tables have these columns:

    - id, path, patient and label, as text. An unknown value is empty. After grouping, patient is
      the split unit and own_patient is the id from the source.
    - Optionally, part (the predefined split), site, split_group, the `FINDINGS`, BreaKHis's
      magnification and subtype, and the clinical covariates.
    - Optionally, how to read an image: `SOURCE`; or file (the real path, if path is
      pseudonymised), the `Frame` fields frame, bits, as_stored, mpp and window, and a lesion's x,
      y and radius (NaN for a whole image). For a bag, the values are the first instance's.
    - After the scan, fingerprint (a content hash) and, for images, pixels (a digest) and signature
      (a perceptual hash). `jbc.data.identities` adds further columns for DICOM files.
    """

    description_template: str
    """A noun phrase for the source. `$instances` is replaced by the plural of `instance_type`."""
    cases: pd.DataFrame
    root: Path = Path()
    """The directory to which the paths are relative."""
    instance_type: InstanceType = InstanceType.IMAGE
    """The storage type of the instances. The default is `ROW` if `table` is passed."""
    from_directories: bool = False
    """Whether the labels and patients were parsed from a directory tree."""
    notes: tuple[str, ...] = ()
    """Messages for the user on how the source was interpreted."""
    patient_source_note: str = ""
    """The entry of `notes` that names the path component from which patient ids were parsed.

    The entry is removed if patient ids from DICOM headers supersede the parsed ids.
    """

    classes: tuple[str, ...] = ()
    """The class names, with the positive class last."""
    positive: str = ""
    """The positive class, or "" if neither the options nor the class names identify the class."""
    malignant: tuple[str, ...] = ()
    """The malignant classes, including `positive`. Empty if any class's malignancy is unknown."""

    table: np.ndarray | None = None
    """The feature matrix [cases, columns] of non-image data. A bag's row is the mean vector."""
    columns: tuple[str, ...] = ()
    """The names of the columns of `table`."""
    instance_features: RaggedArray | None = None
    """The feature vectors of each case, if the cases are bags of vectors."""
    feature_provenance: Mapping[str, str | float] = field(default_factory=dict)
    """The encoder and tile scale that the feature files declare."""

    origin: Origin = "top-left"
    """The image corner from which the lesions' x and y coordinates are measured."""
    mask_values: tuple[MaskValue, ...] = ()
    """The foreground values of the masks, from `DataOptions.mask_values`."""
    image_sizes: np.ndarray | None = None
    """The height and width [cases, 2] of each image or crop. For bags, see `unbagged`."""
    bit_depth: int = 0
    """The bit depth assumed for images whose files declare none, or 0 if no depth was assumed."""
    slide_mpps: tuple[float, ...] = ()
    """The microns per pixel of the whole-slide images in the source."""
    in_colour: bool = True
    """Whether the images are in colour, as determined by the median chroma over all images."""
    traits: dict[str, np.ndarray] = field(default_factory=dict)
    """Maps each `Traits` field name to the values [cases, k] of a potential confounder."""
    half_descriptors: np.ndarray | None = None
    """The appearance descriptors [cases, 2, d] of each image's left and right half."""

    split_units: SplitUnit = SplitUnit.PATIENT
    leaked_patients: dict[str, list[str]] = field(default_factory=dict)
    """Maps an official fold's number to the patients in both the training and the test set."""

    members: "Dataset | None" = None
    """The underlying data set with one case per instance, or None if there are no bags."""
    bag_type: CaseType = CaseType.BAG
    """The type of case that a group of `members` forms: a slide, a volume or a generic bag."""

    def __post_init__(self) -> None:
        if isinstance(self.table, np.ndarray) and self.instance_type is InstanceType.IMAGE:
            object.__setattr__(self, "instance_type", InstanceType.ROW)

    @cached_property
    def instances(self) -> pd.DataFrame:
        """The table with one row per instance, in source order.

        The column `CASE_INDEX` contains the row index in `cases` of each instance's case.
        """
        return self.unbagged.cases.assign(**{CASE_INDEX: self.case_indices})

    @cached_property
    def case_indices(self) -> np.ndarray:
        """The row index in `cases` of each instance's case."""
        if self.members is None:
            return np.arange(len(self.cases))
        return self.members.cases[CASE_INDEX].to_numpy()

    @property
    def unbagged(self) -> "Dataset":
        """A data set with one case per instance, inheriting each bag's label and patient."""
        if self.members is None:
            return self
        inherited = self.cases.filter(["label", "patient", "own_patient"]).iloc[self.case_indices]
        members = self.members.assign(**inherited.reset_index(drop=True))
        return replace(members, classes=self.classes)

    @property
    def case_type(self) -> CaseType:
        if self.is_grouped:
            return self.bag_type
        return CaseType.LESION if self.has_lesions else _DEFAULT_CASE_TYPES[self.instance_type]

    @property
    def has_images(self) -> bool:
        """Whether the instances are images, as opposed to precomputed features."""
        return self.instance_type in (InstanceType.IMAGE, InstanceType.SLIDE)

    @property
    def has_vector_files(self) -> bool:
        return self.instance_type is InstanceType.VECTOR_FILE

    @property
    def is_grouped(self) -> bool:
        """Whether the source's images, files or rows have been grouped into bags."""
        return self.members is not None

    @property
    def has_lesions(self) -> bool:
        return self.has_column("radius") and bool(self.cases["radius"].notna().any())

    @property
    def has_volumes(self) -> bool:
        """Whether any instance is a slice of a volume, or belongs to a directory in a manifest."""
        return self.has_column("in_volume")

    @property
    def has_predefined_split(self) -> bool:
        return self.has_column("part")

    @property
    def has_split_groups(self) -> bool:
        return self.has_column("split_group")

    @property
    def has_masks(self) -> bool:
        """Whether any instance has a ground-truth mask to train on."""
        return self.has_column(MASKS)

    @property
    def has_dicom_headers(self) -> bool:
        """Whether `cases` has the columns that `read_dicom_headers` adds for DICOM files."""
        return self.has_column("header_id")

    @property
    def nouns(self) -> Nouns:
        nouns = _NOUNS[self.instance_type]
        return nouns._replace(case="bag", cases="bags") if self.is_grouped else nouns

    def has_column(self, name: str) -> bool:
        """Return whether `cases` has the optional column `name`."""
        return name in self.cases.columns

    @property
    def description(self) -> str:
        """A plural noun phrase for the cases, such as "bags of images in a manifest"."""
        template = Template(self.description_template)
        instances = template.safe_substitute(instances=self.nouns.instances)
        if not self.is_grouped:
            return instances
        if self.bag_type is CaseType.VOLUME:
            return template.safe_substitute(instances=self.bag_type.plural)
        return f"{self.bag_type.plural} of {instances}"

    @property
    def split_unit(self) -> str:
        """A plural noun phrase for `split_units`, such as "patients and split groups"."""
        return " and ".join(self.describe_split_unit(unit) for unit in self.split_units)

    def describe_split_unit(self, unit: SplitUnit) -> str:
        """Return the plural noun phrase for a single `unit` of this data set."""
        return {
            SplitUnit.PATIENT: "patients",
            SplitUnit.SPLIT_GROUP: "split groups",
            SplitUnit.CASE: self.nouns.cases,
            SplitUnit.CLUSTER: self.nouns.clusters,
        }[unit]

    @cached_property
    def labels(self) -> np.ndarray:
        """The index in `classes` of each case's label."""
        return pd.Index(self.classes).get_indexer(self.cases["label"])

    @cached_property
    def groups(self) -> np.ndarray:
        """The index of each case's split unit, in the sorted order of the column `patient`."""
        return pd.factorize(self.cases["patient"], sort=True)[0]

    @property
    def features(self) -> RaggedArray | np.ndarray:
        """The precomputed features: each bag's vectors, or else one row per case."""
        features = self.table if self.instance_features is None else self.instance_features
        if features is None:
            raise TypeError(
                f"A data set of {self.description} has no precomputed features: table and "
                f"instance_features are None (instance_type={self.instance_type})."
            )
        return features

    @property
    def fingerprints(self) -> list[str]:
        """The content hash of each case. Empty if the data set has not been scanned."""
        return list(self.cases.get("fingerprint", ()))

    @property
    def files(self) -> list[Path]:
        """The real path of each case's file."""
        return [self.root / path for path in self.cases.get("file", self.cases["path"])]

    @property
    def image_refs(self) -> list[ImageRef]:
        """The file, frame, array or lesion of each case, or of the first instance of each bag."""
        if self.has_column(SOURCE):
            return list(self.cases[SOURCE])
        return build_image_refs(self.root, self.cases, self.origin)

    @property
    def case_refs(self) -> list[CaseRef]:
        """The extractor's input for each case: an image, or a `Bag` of images."""
        instances = self.unbagged
        return self.group_images(instances.image_refs, self.case_indices, instances.fingerprints)

    def group_images(
        self, images: Sequence[ImageRef], case_indices: np.ndarray, fingerprints: Sequence[str] = ()
    ) -> list[CaseRef]:
        """Return `images` grouped into one `Bag` per case, or ungrouped if there are no bags.

        `case_indices` contains each image's row index in `cases`, and `fingerprints` contains each
        image's cache key.
        """
        if not self.is_grouped:
            return list(images)
        bags: list[CaseRef] = []
        for rows in list_bag_rows(case_indices):
            bag_fingerprints = [fingerprints[row] for row in rows] if fingerprints else []
            bags.append(Bag([images[row] for row in rows], bag_fingerprints))
        return bags

    def take(self, rows: np.ndarray) -> Self:
        """Return a copy with only the cases in `rows`, a boolean mask or unique indices."""
        rows = np.asarray(rows)
        arrays = {
            name: getattr(self, name)[rows]
            for name in ("table", "instance_features", "image_sizes", "half_descriptors")
            if getattr(self, name) is not None
        }
        return replace(
            self,
            cases=self.cases.iloc[rows].reset_index(drop=True),
            traits={name: values[rows] for name, values in self.traits.items()},
            members=self._take_members(rows),
            **arrays,
        )

    def _take_members(self, rows: np.ndarray) -> "Dataset | None":
        """Return the members of the cases that `rows` selects, with `CASE_INDEX` renumbered."""
        if self.members is None:
            return None
        selected_cases = pd.Index(np.arange(len(self.cases))[rows])
        case_indices = selected_cases.get_indexer(self.case_indices)
        return self.members.assign(**{CASE_INDEX: case_indices}).take(case_indices >= 0)

    def assign(self, **columns: object) -> Self:
        """Return a copy with `columns` added to `cases`, overwriting same-named columns."""
        return replace(self, cases=self.cases.assign(**columns))

    def add_note(self, text: str) -> Self:
        """Return a copy with `text` appended to `notes`."""
        return replace(self, notes=(*self.notes, text))

    def add_bag_sizes(self, sizes: np.ndarray) -> Self:
        """Return a copy with the instance counts `sizes` [cases] as a potential confounder."""
        return replace(self, traits=self.traits | {"instances": np.log(sizes)[:, None]})
