"""Standardise the spelling of labels and patient ids, and determine the positive class."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from jbc.data.ambiguity import build_ambiguity_error, format_option
from jbc.data.class_semantics import find_diseased_classes, find_malignant_classes, split_words
from jbc.data.dataset import DataOptions, Dataset
from jbc.data.missing_labels import find_missing_labels, format_label_counts
from jbc.errors import (
    InputError,
    escape_control_characters,
    format_suggestion,
    format_truncated_list,
)

MAX_CLASSES = 100
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
"""Maps each accepted subset name of a predefined split to "train", "validation" or "test"."""
_NNUNET_SPLIT_NAMES = {"imagestr": "train", "imagests": "test"}
_INVISIBLE_CHARACTER = re.compile("[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]")


def normalize_spelling(name: str) -> str:
    """Return a key for comparing spellings of `name`.

    The key ignores letter case, character width, spacing, invisible characters and a final period.
    """
    name = _INVISIBLE_CHARACTER.sub("", unicodedata.normalize("NFKC", name)).casefold()
    return " ".join(name.replace("_", " ").split()).removesuffix(".") or name.strip()


def standardize_spelling(names: pd.Series) -> pd.Series:
    """Return `names` with each name replaced by the most frequent equivalent spelling.

    Two spellings are equivalent if `normalize_spelling` returns the same key for both.
    """
    spelling_by_key: dict[str, str] = {}
    replacements = {}
    for name in names.value_counts().index:
        cleaned = " ".join(_INVISIBLE_CHARACTER.sub("", unicodedata.normalize("NFC", name)).split())
        replacements[name] = spelling_by_key.setdefault(normalize_spelling(name), cleaned)
    return names.map(replacements).astype(names.dtype)


def encode_labels(labels: pd.Series) -> np.ndarray:
    """Return an integer code for each of `labels`, in order of appearance and ignoring spelling."""
    return pd.factorize(standardize_spelling(labels))[0]


def parse_split_name(name: str) -> str:
    """Return "train", "validation" or "test" for a `name` such as `training_set` or `Test1`.

    The result is "" if `name` does not denote exactly one subset.
    """
    name = _NNUNET_SPLIT_NAMES.get(name.casefold(), name)
    words = [re.sub(r"(?<=.)(set|data|images)$", "", word) for word in split_words(name)]
    subsets = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    # A name with a multi-digit number, such as test_014, identifies a slide.
    is_numbered = any(word.isdigit() and len(word) > 1 for word in words)
    return subsets.pop() if len(subsets) == 1 and not is_numbered else ""


def resolve_classes(dataset: Dataset, options: DataOptions, require_labels: bool = True) -> Dataset:
    """Return `dataset` filtered to `options.classes`, with the positive class last in `classes`.

    With `require_labels`, cases whose label is a missing-value token are dropped first.
    """
    if require_labels:
        dataset = _drop_missing_labels(dataset, options)
    labels = _merge_abnormal_classes(standardize_spelling(dataset.cases["label"]), options)
    dataset = dataset.assign(label=labels, patient=standardize_spelling(dataset.cases["patient"]))
    class_by_key = {
        normalize_spelling(name): name for name in sorted(set(labels), key=str.casefold)
    }
    if options.classes:
        requested = [_lookup_class(name, class_by_key, "--classes") for name in options.classes]
        class_by_key = {key: name for key, name in class_by_key.items() if name in requested}
        dataset = dataset.take(labels.isin(requested).to_numpy())
    names = list(class_by_key.values())
    if options.positive:
        positive = _lookup_class(options.positive, class_by_key, "--positive")
    else:
        default_positive = class_by_key.get(normalize_spelling(dataset.positive))
        positive = default_positive or _infer_positive_class(dataset, names)
    classes = tuple(sorted(names, key=lambda name: name == positive))
    malignant = find_malignant_classes(classes)
    if positive not in malignant:
        malignant = ()
    return replace(dataset, classes=classes, positive=positive, malignant=malignant)


def require_positive_class(dataset: Dataset) -> None:
    """Raise `InputError` if `dataset.positive` is empty, listing the `--positive` choices."""
    if dataset.positive:
        return
    sizes = dataset.cases["label"].value_counts()
    raise build_ambiguity_error(
        f"The class names ({format_truncated_list(dataset.classes, 4)}) do not identify the "
        "positive class, whose probability is the score.",
        {format_option("--positive", name): f"{sizes[name]} examples" for name in dataset.classes},
        code="ambiguous_positive_class",
    )


def require_trainable_classes(dataset: Dataset) -> None:
    """Raise `InputError` unless every case is in one of 2 to `MAX_CLASSES` classes."""
    if "" in dataset.classes:
        unlabelled_paths = dataset.cases["path"][dataset.cases["label"] == ""]
        raise InputError(
            f"These images in {dataset.root} are in no class directory: "
            f"{format_truncated_list(unlabelled_paths, 4)}. Training requires at least two "
            "classes with one directory each, such as benign/ and malignant/. If the file names "
            "contain the class, pass a pattern such as --pattern '{label}_*'.",
            code="unlabelled_images",
        )
    if len(dataset.classes) < 2:
        raise InputError(
            f"The data has only one class, '{dataset.positive}'. Training and testing require at "
            "least two classes, such as benign and malignant. A label such as NA or unknown is a "
            "class only if --classes lists the label.",
            code="too_few_classes",
        )
    if len(dataset.classes) > MAX_CLASSES:
        raise InputError(
            f"The data has {len(dataset.classes)} classes "
            f"({format_truncated_list(dataset.classes, 4)}), and the limit is {MAX_CLASSES}. "
            "Check that the labels are classes, not patient ids.",
            code="too_many_classes",
        )


def _drop_missing_labels(dataset: Dataset, options: DataOptions) -> Dataset:
    """Return `dataset` without the cases whose label is a missing-value token, such as NA."""
    labels = dataset.cases["label"]
    # An empty label is an image outside the class directories, which is reported as an error.
    is_missing = find_missing_labels(labels, (*options.classes, options.positive)) & (labels != "")
    if is_missing.all() or not is_missing.any():
        return dataset
    return dataset.take(~is_missing.to_numpy()).add_note(
        f"{is_missing.sum()} cases have no label and are excluded: "
        f"{format_label_counts(labels[is_missing])}."
    )


def _merge_abnormal_classes(labels: pd.Series, options: DataOptions) -> pd.Series:
    """Return `labels`, with all classes except "normal" renamed to "abnormal" if requested.

    Either `options.task` or an entry of `options.classes` can request the class "abnormal".
    """
    absent_classes = {name.casefold() for name in options.classes} - set(labels.str.casefold())
    if options.task != "abnormal" and "abnormal" not in absent_classes:
        return labels
    is_normal = labels.str.casefold() == "normal"
    if not is_normal.any():
        raise InputError(
            "Classifying abnormal against normal requires a class named normal, but the data has "
            f"only {format_truncated_list(sorted(set(labels)))}. Change data.task or --classes.",
            code="missing_normal_class",
        )
    return labels.where(is_normal | (labels == ""), "abnormal")


def _infer_positive_class(dataset: Dataset, names: list[str]) -> str:
    """Return the diseased class among `names`, or "" if the names do not determine one.

    Of several candidates, the class named "malignant" is preferred, and then the largest class.
    """
    if len(names) > MAX_CLASSES:
        return ""
    sizes = dataset.cases["label"].value_counts()
    candidates = names if len(names) == 1 else find_diseased_classes(names)
    return max(
        candidates,
        key=lambda name: (normalize_spelling(name) == "malignant", sizes[name]),
        default="",
    )


def _lookup_class(name: str, class_by_key: Mapping[str, str], flag: str) -> str:
    """Return the class in `class_by_key` that matches `name`, ignoring spelling differences.

    If no class matches, raise `InputError` that cites the command-line option `flag`.
    """
    # Messages escape the control characters in a class name, and the user may copy that form.
    classes = {normalize_spelling(escape_control_characters(c)): c for c in class_by_key.values()}
    classes.update(class_by_key)
    key = normalize_spelling(name)
    if key not in classes:
        raise InputError(
            f"{flag} names '{name}', but the data has no such class. "
            + format_suggestion(name, dict.fromkeys(classes.values())),
            code="unknown_class",
        )
    return classes[key]
