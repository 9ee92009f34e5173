"""Explain a run's predictions with example images, heatmaps and fuzzy membership curves."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from jbc.attribution.heatmap_type import HeatmapType, get_heatmap_type
from jbc.attribution.heatmaps import compute_heatmap, iterate_grid_features, select_class_pairs
from jbc.attribution.instance_model import to_instance_model
from jbc.attribution.layers import ClassPair
from jbc.attribution.top_tiles import rank_tiles
from jbc.data.bags import list_case_images
from jbc.data.dataset import EVALUATION_MASKS, MASKS, Dataset
from jbc.data.ground_truth_masks import check_mask_values, has_masks, list_case_masks, read_mask
from jbc.data.mask_values import AmbiguousMaskError
from jbc.encoders.feature_set import MEMBERS, FeatureSet
from jbc.errors import InputError
from jbc.evaluation.intervals import estimate_mean
from jbc.evaluation.metrics import get_patient_ids
from jbc.imaging.planes import resize
from jbc.io.images import ImageRef, open_image
from jbc.io.tiling import open_overview
from jbc.model.instances import compute_instance_attributions
from jbc.model.model import Model
from jbc.nn.fuzzy import compute_membership_curves
from jbc.report.coarse_maps import coarsen_heatmap, create_blank_image
from jbc.report.heatmaps import build_colour_key
from jbc.report.overlay import format_css_colours, overlay_heatmap
from jbc.report.page import FIGURES_DIRECTORY
from jbc.report.tile_images import rasterize_tile_scores
from jbc.report.withholding import should_withhold_image
from jbc.runs.results import Results

log = logging.getLogger(__name__)
_MAX_INCORRECT_EXAMPLES = 8
_MAX_CORRECT_EXAMPLES = 4
_SCALE_SAMPLE_SIZE = 16
_MASK_SAMPLE_SIZE = 48
_SATURATION_QUANTILE = 0.99
"""The quantile of the absolute attributions at which a heatmap's colour saturates."""
_FIGURE_SIZE_PX = 640
_MASK_SHAPE = (128, 128)
"""The shape at which heatmaps are compared with ground-truth masks."""


class ExplanationContext(NamedTuple):
    """A model and the scored cases, from which example images and heatmaps are computed.

    The methods accept rows of a table of predictions, whose index is the row in `dataset`.
    """

    model: Model
    dataset: Dataset
    features: FeatureSet
    by_fold: bool
    """Whether each case was scored by the fold that held out the case, not by the ensemble."""

    @property
    def has_heatmaps(self) -> bool:
        """Whether the model has grid or tile heatmaps, which explain a whole case's score."""
        return get_heatmap_type(self.model) in (HeatmapType.GRID, HeatmapType.TILE)

    def iter_images(self, cases: pd.DataFrame) -> Iterator[ImageRef]:
        """Yield the image of each of `cases`, or a bag's image with the highest log-odds."""
        sources = self.dataset.case_refs
        for row, fold in zip(cases.index, self._list_folds(cases), strict=True):
            images = list_case_images(sources[row])
            if len(images) == 1:
                yield images[0]
                continue
            bag = self.features.take(np.array([row]))
            (attribution,) = compute_instance_attributions(self.model, bag, fold)
            image_indices = bag.get_instances(MEMBERS).read(0)
            yield images[image_indices[attribution.log_odds.argmax()]]

    def iter_heatmaps(self, cases: pd.DataFrame) -> Iterator[tuple[np.ndarray, ClassPair | None]]:
        """Yield the heatmap and the contrasted class pair of each of `cases`.

        The pair is None for a tile heatmap, whose values are the positive class's log-odds.
        """
        image_refs = self.dataset.image_refs
        sources = [image_refs[row] for row in cases.index]
        if get_heatmap_type(self.model) is HeatmapType.TILE:
            return self._iter_tile_heatmaps(cases, sources)
        return self._iter_grid_heatmaps(cases, sources)

    def _iter_tile_heatmaps(
        self, cases: pd.DataFrame, sources: list[ImageRef]
    ) -> Iterator[tuple[np.ndarray, None]]:
        """Yield the rasterised tile scores of the first image of each of `cases`."""
        for row, source, fold in zip(cases.index, sources, self._list_folds(cases), strict=True):
            (bag_tiles,) = rank_tiles(self.model, self.features.take(np.array([row])), fold)
            tiles = bag_tiles.select_image(0)
            yield rasterize_tile_scores(open_overview(source), tiles.boxes, tiles.log_odds), None

    def _iter_grid_heatmaps(
        self, cases: pd.DataFrame, sources: list[ImageRef]
    ) -> Iterator[tuple[np.ndarray, ClassPair]]:
        """Yield the feature-grid heatmap and the contrasted class pair of each of `cases`.

        For a misclassified case, the pair is the predicted class and the true class.
        """
        model, folds = self.model, self._list_folds(cases)
        cached_features = self.features.take(cases.index.to_numpy())
        grid_features = iterate_grid_features(model, cached_features, sources, folds)
        for case, features, source, fold in zip(
            cases.itertuples(), grid_features, sources, folds, strict=True
        ):
            if case.predicted in ("", case.label):
                (pair,) = select_class_pairs(model.score(features, fold))
            else:
                indices = model.classes.index(case.predicted), model.classes.index(case.label)
                pair = min(indices), max(indices)
            yield compute_heatmap(model, features, open_image(source), pair, fold), pair

    def _list_folds(self, cases: pd.DataFrame) -> list[int | None]:
        """Return the fold that scored each of `cases`, where None is the ensemble."""
        return cases["fold"].tolist() if self.by_fold else [None] * len(cases)


def measure_heatmap_scale(context: ExplanationContext, rows: np.ndarray) -> float | None:
    """Return the attribution at which all of the model's heatmaps saturate, or None if unknown.

    It is estimated from a class-balanced sample of `rows`, the first fold's training cases.
    """
    if get_heatmap_type(context.model) is HeatmapType.INSTANCE_GRID:
        context = _select_first_instances(context)
    if not context.has_heatmaps:
        return None
    shuffled = context.dataset.cases.iloc[rows].sample(frac=1, random_state=0)
    sample = _interleave_classes(shuffled).head(_SCALE_SAMPLE_SIZE).assign(predicted="", fold=1)
    try:
        magnitudes = [abs(heatmap[heatmap != 0]) for heatmap, _ in context.iter_heatmaps(sample)]
    except InputError:  # An image that has changed since it was scored must not abort the run.
        return None
    return float(np.quantile(np.hstack([[0], *magnitudes]), _SATURATION_QUANTILE)) or None


def add_explanations(results: Results, context: ExplanationContext, scale: float) -> Results:
    """Add the most confident incorrect and correct predictions to `results`, with figures.

    Heatmaps saturate at `scale`. If there are ground-truth masks, their overlap with the heatmaps
    is added to the metrics.
    """
    incorrect, correct = _rank_examples(results.predictions, context.model.classes[-1])
    incorrect = incorrect.head(_MAX_INCORRECT_EXAMPLES)
    correct = correct.head(_MAX_CORRECT_EXAMPLES if context.has_heatmaps else 0)
    details = {
        "mistakes": _save_examples(results, context, incorrect, "mistake", scale),
        "successes": _save_examples(results, context, correct, "success", scale),
    }
    overlap = _measure_mask_overlap(context, results.predictions) if context.has_heatmaps else {}
    return replace(results, details=results.details | details, metrics=results.metrics | overlap)


def get_first_fold_memberships(model: Model) -> dict[str, list[float]] | None:
    """Return the first fold's fuzzy membership curves, or None if `model` has no fuzzy scoring."""
    config = model.config
    if config.classifier.kind != "network" or not config.network.fuzzy:
        return None
    rules = model.folds[0].head["variables"]["params"]["scoring"]["rules"]
    curves = compute_membership_curves(**{name: values[-1] for name, values in rules.items()})
    logits, low, high = np.round(np.array(curves, float), 4).tolist()
    return {"logit": logits, "low": low, "high": high}


def _select_first_instances(context: ExplanationContext) -> ExplanationContext:
    """Return `context` with each bag reduced to the first image, as in `Dataset.image_refs`."""
    arrays = {
        name: np.stack([bag[0].copy() for bag in context.features.get_instances(name)])
        for name in context.features.arrays
    }
    return context._replace(
        model=to_instance_model(context.model), features=FeatureSet.from_arrays(arrays)
    )


def _rank_examples(predictions: pd.DataFrame, positive: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the incorrect and the correct `predictions`, one per patient, most confident first.

    The correct ones alternate between the classes, starting with `positive`.
    """
    table = predictions.assign(patient_key=get_patient_ids(predictions))
    table = table.sort_values("confidence", ascending=False, kind="stable")
    is_incorrect = table["label"] != table["predicted"]
    incorrect = table[is_incorrect].drop_duplicates("patient_key")
    correct = table[~is_incorrect].drop_duplicates("patient_key")
    is_positive = correct["label"] == positive
    return incorrect, _interleave_classes(pd.concat([correct[is_positive], correct[~is_positive]]))


def _interleave_classes(cases: pd.DataFrame) -> pd.DataFrame:
    """Return `cases` in round-robin order of label, preserving the order within each class."""
    return cases.iloc[cases.groupby("label").cumcount().argsort(kind="stable")]


def _save_examples(
    results: Results, context: ExplanationContext, cases: pd.DataFrame, prefix: str, scale: float
) -> list[dict[str, Any]]:
    """Save the figures of `cases` as PREFIX-N-*.jpg, and return their entries in `details.json`.

    A withheld image gets only a coarse heatmap, on a blank background.
    """
    columns = cases[["id", "label", "predicted", "confidence"]]
    records = columns.assign(image="", heat="", withheld=False).to_dict("records")
    if not context.dataset.has_images:
        return records
    directory = results.folder / FIGURES_DIRECTORY
    directory.mkdir(exist_ok=True)

    def save_figure(index: int, key: str, figure: Image.Image) -> None:
        records[index][key] = f"{prefix}-{index + 1}-{key}.jpg"
        _save_without_metadata(figure, directory / records[index][key])

    images = {}
    for index, source in enumerate(context.iter_images(cases)):
        records[index]["withheld"] = should_withhold_image(source, results.config.data)
        with suppress(InputError):
            images[index] = _read_figure_image(context.model, source, records[index]["withheld"])
            if not records[index]["withheld"]:
                save_figure(index, "image", images[index])
    if not context.has_heatmaps:
        return records

    # An out-of-distribution case has no predicted class to explain.
    indices = [index for index in images if records[index]["predicted"]]
    heatmaps = context.iter_heatmaps(cases.iloc[indices])
    for index, (heatmap, pair) in zip(indices, heatmaps, strict=True):
        colour_key = build_colour_key(context.model, pair)
        if records[index]["withheld"]:
            heatmap = coarsen_heatmap(heatmap, images[index].size)
        overlay = overlay_heatmap(images[index], heatmap, scale, colour_key.values())
        save_figure(index, "heat", overlay)
        records[index]["colours"] = format_css_colours(colour_key)
    return records


def _read_figure_image(model: Model, source: ImageRef, is_withheld: bool) -> Image.Image:
    """Return `source` resized for a figure, or a blank image of that size if `is_withheld`."""
    is_tiled = get_heatmap_type(model) is HeatmapType.TILE
    image = open_overview(source).image if is_tiled else open_image(source)
    zoom = _FIGURE_SIZE_PX / max(image.size)
    size = max(1, round(zoom * image.width)), max(1, round(zoom * image.height))
    return create_blank_image(size) if is_withheld else image.resize(size, reducing_gap=2)


def _save_without_metadata(image: Image.Image, path: Path) -> None:
    """Save `image` to `path` without comments and tags, which may identify the patient."""
    image.info.clear()
    image.save(path, quality=80)


def _measure_mask_overlap(context: ExplanationContext, predictions: pd.DataFrame) -> dict[str, Any]:
    """Return metrics of the heatmap attribution inside ground-truth masks, or {} without masks."""
    dataset = context.dataset
    dataset = replace(dataset, cases=dataset.cases.rename(columns={EVALUATION_MASKS: MASKS}))
    cases = predictions[has_masks(dataset)[predictions.index] & ~predictions.index.duplicated()]
    masks = _sample_masks(dataset, cases) if len(cases) else {}
    if not masks:
        return {}
    cases = cases.loc[list(masks)]
    inside_fractions, peak_count = [], 0
    for (heatmap, _), mask in zip(context.iter_heatmaps(cases), masks.values(), strict=True):
        weights = resize(abs(heatmap), mask.shape) + 1e-12
        inside_fractions.append(np.average(mask, weights=weights))
        peak_count += int(mask.flat[weights.argmax()] > 0.5)
    groups = pd.factorize(cases["split_group"])[0]
    return {
        "heat_maps": {
            "images": len(cases),
            "inside_masks": estimate_mean(np.array(inside_fractions, float), groups),
            "mask_area": np.mean([mask.mean() for mask in masks.values()], dtype=float),
            "peaks_inside": peak_count,
        }
    }


def _sample_masks(dataset: Dataset, cases: pd.DataFrame) -> dict[int, np.ndarray]:
    """Return a random sample of the non-empty ground-truth masks of `cases`, by `dataset` row."""
    try:
        check_mask_values(dataset)
    except AmbiguousMaskError as error:
        log.warning("The heatmaps are not compared with the ground-truth masks. %s", error)
        return {}
    mask_paths, images = list_case_masks(dataset), dataset.image_refs
    masks = {}
    for row in cases.sample(frac=1, random_state=0).index:
        with suppress(InputError):
            mask = read_mask(mask_paths[row], images[row], dataset.mask_values)
            if mask.any():
                masks[row] = resize(mask, _MASK_SHAPE)
        if len(masks) == _MASK_SAMPLE_SIZE:
            break
    return masks
