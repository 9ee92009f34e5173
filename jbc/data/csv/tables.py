"""Read a table into a `Dataset`: as a manifest that lists images, or as numeric features."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from jbc.data.ambiguity import format_option
from jbc.data.bags import BAG
from jbc.data.clinical.values import COVARIATE_PREFIX, read_covariate
from jbc.data.csv.bag_columns import read_bags, require_one_patient_per_bag
from jbc.data.csv.case_rows import (
    describe_extra_headers,
    list_option_columns,
    read_case_table,
    read_paths,
    read_row_ids,
)
from jbc.data.csv.columns import (
    ID_HEADERS,
    LABEL_HEADERS,
    PATH_HEADERS,
    PATIENT_HEADER_TIERS,
    SITE_HEADERS,
    SPLIT_GROUP,
    SPLIT_HEADERS,
    TEXT_HEADERS,
    find_position_columns,
    is_bookkeeping_column,
    is_id_header,
)
from jbc.data.csv.identifier_columns import IdentifierType, find_identifier_columns
from jbc.data.csv.image_columns import choose_image_column
from jbc.data.csv.image_paths import build_paths, list_template_columns
from jbc.data.csv.label_columns import has_complete_labels, read_labels
from jbc.data.csv.label_leakage import find_near_label_proxies, is_label_proxy
from jbc.data.csv.labelled_rows import (
    drop_unlabelled_rows,
    mark_unlabelled_rows,
    select_rows_of_labelled_images,
)
from jbc.data.csv.laterality import NO_LATERALITY, get_used_columns
from jbc.data.csv.manifests import build_manifest_dataset
from jbc.data.csv.mask_columns import drop_mask_column, list_masks
from jbc.data.csv.parsing import Table, normalize_column_name
from jbc.data.csv.patient_columns import read_patients
from jbc.data.dataset import FINDINGS, DataOptions, Dataset
from jbc.data.labels import encode_labels, parse_split_name
from jbc.data.row_identifiers import add_identifiers, reject_identifier_covariates
from jbc.errors import InputError, format_truncated_list

# The note that reports the source of each field of `Dataset.cases`.
_ROLE_NOTES = {
    "label": "The labels are the column '{}'.",
    "part": "The split is the column '{}'.",
    "site": "The sites are the column '{}'.",
}


@dataclass(frozen=True)
class _ParsedTable:
    """A table after each stage of row and column selection."""

    raw: Table
    """The table with all rows and columns, including the columns in `data.ignore_columns`.

    Ignored columns are retained because identifiers from such a column may occur in the paths.
    """
    full: Table
    """The table with all rows, but without the columns in `data.ignore_columns`."""
    selected: Table
    """The rows of `full` that become cases."""
    unlabelled_note: str
    """The note on the rows that were dropped for a missing label, or ""."""
    identifier_columns: dict[str, IdentifierType]
    other_columns: list[str]
    """The columns of `selected` to which no header convention or option assigns a role."""

    @property
    def has_dropped_rows(self) -> bool:
        return len(self.selected.rows) < len(self.full.rows)


def read_csv(
    path: Path | pd.DataFrame, options: DataOptions, require_labels: bool = True
) -> Dataset:
    """Read a manifest or a feature table.

    Args:
        path: A CSV file, an Excel workbook or a data frame.
        options: The options that assign roles to columns. Unassigned roles are inferred.
        require_labels: Whether to drop the rows without a label. If false, their label is
            "unlabelled".

    Returns:
        The dataset, with notes that state the role of each column.
    """
    parsed = _parse_source(path, options, require_labels)
    numeric_columns = _find_numeric_columns(parsed)
    image_template = ""
    if options.csv != "features":
        image_template = options.path or choose_image_column(
            drop_mask_column(parsed.selected, options), numeric_columns, options.csv == "manifest"
        )
    cases, role_columns, notes = _read_cases(parsed, image_template, options)

    if image_template:
        dataset, data_columns = _read_manifest(parsed, cases, image_template, options)
    else:
        feature_columns = [column for column in numeric_columns if column not in role_columns]
        dataset, data_columns = _read_feature_table(parsed, cases, feature_columns)

    option_columns = [*options.by_columns, *options.bag_column.split(",")]
    used_columns = {*role_columns, *data_columns, *parsed.selected.find_columns(option_columns)}
    if unused_columns := [name for name in parsed.other_columns if name not in used_columns]:
        note = f"These columns are not used: {format_truncated_list(unused_columns)}."
        has_covariates = not all(map(is_id_header, unused_columns))
        if image_template and has_covariates and not options.with_columns:
            note += " To train on clinical covariates too, list them after --with."
        dataset = dataset.add_note(note)
    return replace(dataset, notes=(*filter(None, notes), *dataset.notes))


def _get_label_headers(options: DataOptions) -> Sequence[str]:
    return [options.label_column] if options.label_column else LABEL_HEADERS


def _parse_source(
    path: Path | pd.DataFrame, options: DataOptions, require_labels: bool
) -> _ParsedTable:
    """Return the table `path` with rows and columns selected, after validating `options`."""
    label_headers = _get_label_headers(options)
    text_names = [*TEXT_HEADERS, *FINDINGS, *list_option_columns(options), *options.with_columns]
    header_names = [*label_headers, *PATH_HEADERS, *list_template_columns(options.path)]
    raw = read_case_table(path, header_names, text_names, is_id_header)
    for name in filter(None, (options.label_column, options.site_column)):
        raw.resolve_column(name)
    identifier_columns = find_identifier_columns(raw.rows, raw.get_ids)
    reject_identifier_covariates(options.with_columns, identifier_columns)
    if options.laterality_column.casefold() not in ("", NO_LATERALITY):
        raw.resolve_column(options.laterality_column)

    ignored_columns = [raw.resolve_column(name) for name in options.ignore_columns]
    full = replace(raw, rows=raw.rows.drop(columns=ignored_columns))
    if require_labels or options.task == "masks":
        selected, note = drop_unlabelled_rows(full, label_headers, options)
    else:
        selected, note = mark_unlabelled_rows(full, label_headers), ""
    other_columns = selected.rows.columns.difference(selected.find_columns(text_names), sort=False)
    return _ParsedTable(raw, full, selected, note, identifier_columns, list(other_columns))


def _find_numeric_columns(parsed: _ParsedTable) -> list[str]:
    """Return the numeric columns, excluding positions, ids, counters and acquisition metadata."""
    # A shuffled row counter is recognized by having no gaps, which needs the dropped rows too.
    tables = [parsed.selected, parsed.full] if parsed.has_dropped_rows else [parsed.selected]
    excluded_columns = {*find_position_columns(parsed.other_columns), *parsed.identifier_columns}
    return [
        column
        for column in parsed.other_columns
        if column not in excluded_columns
        and parsed.selected.has_numbers(column)
        and not any(is_bookkeeping_column(column, table.get_numbers(column)) for table in tables)
    ]


def _read_cases(
    parsed: _ParsedTable, image_template: str, options: DataOptions
) -> tuple[pd.DataFrame, set[str], list[str]]:
    """Read the path, label, split, site, patient, bag and covariates of each selected row.

    Returns:
        The cases, the names of the path, label, split, site and patient columns, and the notes.
    """
    table = parsed.selected
    cases, path_source = read_paths(table, image_template, options.pattern)
    cases, columns_by_role = _add_role_columns(table, cases, options)
    role_columns = {
        *columns_by_role.values(),
        *table.find_columns(list_template_columns(path_source)),
    }
    sentences = [_ROLE_NOTES[role].format(column) for role, column in columns_by_role.items()]
    if image_template:
        sentences.append(f"The images are found by {format_option('--path', image_template)}.")
    notes = [" ".join(sentences)]

    if "patient" not in cases:
        require_one_patient_per_bag(table, options)
        patients = read_patients(table, cases, path_source, options)
        cases = cases.join(patients.columns)
        notes.append(patients.note)
        role_columns.add(patients.source)
    bags, bag_note = read_bags(table, cases, options)
    if bags is not None:
        cases[BAG] = bags
    notes += [bag_note, describe_extra_headers(table), parsed.unlabelled_note]

    # The site is the only role that may also be a covariate.
    reserved_columns = role_columns - {columns_by_role.get("site", "")}
    _reject_reserved_covariates(table, options.with_columns, reserved_columns)
    for name in options.clinical_columns:
        cases[COVARIATE_PREFIX + normalize_column_name(name)] = read_covariate(table, name)
    cases = add_identifiers(cases, parsed.identifier_columns, parsed.raw.get_ids)
    return cases, role_columns, notes


def _add_role_columns(
    table: Table, cases: pd.DataFrame, options: DataOptions
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Add `label`, `part` and `site` to `cases`, unless `--pattern` already set the field.

    Returns:
        The cases, and the source column of each added field.
    """
    columns_by_role = {}
    label_headers = _get_label_headers(options)
    if "label" not in cases:
        if options.task == "masks" and not has_complete_labels(table, label_headers):
            cases["label"] = ""
        else:
            labels, columns_by_role["label"] = read_labels(table, label_headers)
            cases = cases.join(labels)
    if "part" not in cases and (column := table.find_column(SPLIT_HEADERS)):
        names = table.get_nonempty_strings(column)
        cases["part"] = names.map({name: parse_split_name(name) for name in names.unique()})
        table.require_valid_rows(
            cases["part"] != "",
            column,
            "is not train, validation or test",
            code="invalid_split_name",
        )
        columns_by_role["part"] = column
    site_headers = [options.site_column] if options.site_column else SITE_HEADERS
    if "site" not in cases and (column := table.find_column(site_headers)):
        cases["site"] = table.get_ids(column)
        columns_by_role["site"] = column
    return cases, columns_by_role


def _reject_reserved_covariates(
    table: Table, covariate_names: Sequence[str], role_columns: Collection[str]
) -> None:
    """Raise `InputError` if `covariate_names` includes a role column, a finding or an id."""
    reserved_headers = [*FINDINGS, *PATIENT_HEADER_TIERS[0], SPLIT_GROUP]
    reserved_columns = {*role_columns, *table.find_columns(reserved_headers)}
    for column in table.find_columns(covariate_names):
        if column in reserved_columns or is_id_header(column):
            raise InputError(
                f"The column '{column}' contains a label, an id, a path or the split, and would "
                f"cause data leakage as a covariate. Remove '{column}' from --with.",
                code="reserved_covariate",
            )


def _read_manifest(
    parsed: _ParsedTable, cases: pd.DataFrame, image_template: str, options: DataOptions
) -> tuple[Dataset, list[str]]:
    """Return the image dataset, and the names of the mask, laterality and geometry columns."""
    table = parsed.selected
    mask_table, image_paths = table, cases["path"]
    if parsed.has_dropped_rows:
        path_columns = table.find_columns(list_template_columns(image_template))
        mask_table = select_rows_of_labelled_images(parsed.full, cases.index, path_columns)
        image_paths = build_paths(mask_table, image_template)
    masks = list_masks(mask_table, image_paths, options)
    dataset = build_manifest_dataset(table, cases, options, masks)
    return dataset, [
        *table.find_columns(list_template_columns(masks.source)),
        *get_used_columns(table, dataset.cases, options.laterality_column),
        *(name for name in parsed.other_columns if normalize_column_name(name) in dataset.cases),
    ]


def _read_feature_table(
    parsed: _ParsedTable, cases: pd.DataFrame, numeric_columns: list[str]
) -> tuple[Dataset, list[str]]:
    """Return the feature dataset, and the names of the feature and case metadata columns."""
    table = parsed.selected
    # `jbc embed` writes these columns, and its output is recognized by `split_group`.
    metadata_columns = []
    if table.find_column([SPLIT_GROUP]):
        metadata_columns = table.find_columns(["subtype", "magnification"])
    for column in metadata_columns:
        cases[normalize_column_name(column)] = table.get_ids(column)
    # Rows are numbered as in prediction, which keeps the unlabelled rows.
    cases["id"] = read_row_ids(table if table.find_column(ID_HEADERS) else parsed.full)
    candidates = [column for column in numeric_columns if column not in metadata_columns]
    dataset = _build_feature_dataset(table, cases, candidates)
    return dataset, [*metadata_columns, *dataset.columns]


def _build_feature_dataset(source: Table, cases: pd.DataFrame, columns: list[str]) -> Dataset:
    """Return a dataset whose features are the `columns` of `source`, except for label proxies."""
    labels = encode_labels(cases["label"])
    patient_count = cases["patient"].nunique() if (cases["patient"] != "").all() else len(cases)
    features, proxies = [], []
    for column in columns:
        if is_label_proxy(column, source.get_numbers(column), labels, patient_count):
            proxies.append(column)
        else:
            features.append(column)
    proxy_names = format_truncated_list(proxies)
    proxy_note = f"These columns encode the label, so they are not features: {proxy_names}."
    if not features:
        message = f"{source.path} has neither a 'path' column of images nor a numeric column."
        raise InputError(
            f"{message} {proxy_note}" if proxies else message, code="no_feature_columns"
        )

    hint = "Correct or delete the listed rows, or exclude the column with data.ignore_columns."
    table = source.to_matrix(features, hint)
    cases = cases.reset_index(drop=True)
    dataset = Dataset("rows of a feature table", cases, table=table, columns=tuple(features))
    dataset = dataset.add_note(
        f"The features are {len(features)} columns: {format_truncated_list(features, 4)}."
    )
    if aucs := find_near_label_proxies(table, labels):
        scores = format_truncated_list(f"{features[i]} (AUC {auc:.2f})" for i, auc in aucs.items())
        dataset = dataset.add_note(
            f"Each of these columns nearly determines the label: {scores}. Exclude any that is not "
            "known before the diagnosis, with --set data.ignore_columns=NAME."
        )
    return dataset.add_note(proxy_note) if proxies else dataset
