"""Score predicted masks against the ground-truth masks, and draw examples for the report."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd
from PIL import Image

from jbc.data.dataset import Dataset
from jbc.data.ground_truth_masks import has_masks, list_case_masks, read_mask
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.tokens import GRID_BOX, GRIDS
from jbc.evaluation.intervals import estimate_mean
from jbc.imaging.content import pad_to_source
from jbc.imaging.planes import resize
from jbc.io.images import ImageRef, open_image
from jbc.model.model import Model
from jbc.report.coarse_maps import draw_coarse_prediction
from jbc.report.overlay import draw_mask_contours
from jbc.report.page import FIGURES_DIRECTORY
from jbc.report.withholding import should_withhold_image
from jbc.runs.results import Results
from jbc.runtime.progress import track_progress
from jbc.runtime.threads import map_in_threads
from jbc.segmentation.dice import compute_dice, threshold_probabilities
from jbc.segmentation.token_head import MASK_THRESHOLD, predict_mask_probabilities

MaskPredictor: TypeAlias = Callable[[int, int], np.ndarray]
"""A function from a case's row and fold to its foreground probabilities, at any resolution."""
ResultsT = TypeVar("ResultsT", bound=Results)
_MAX_EXAMPLES = 8
_THUMBNAIL_SIZE = (420, 420)


def add_model_mask_metrics(
    results: Results, dataset: Dataset, model: Model, features: FeatureSet, by_fold: bool
) -> Results:
    """Call `add_mask_metrics` with the mask head of `model`, if it has one.

    `by_fold` is whether each case was scored by its own fold's model, rather than by the ensemble.
    """
    if not model.has_mask_head:
        return results

    def predict_mask(row: int, fold: int) -> np.ndarray:
        heads = [fold_model.mask_head for fold_model in model.get_folds(fold if by_fold else None)]
        array_row = features.rows[row]
        probabilities = predict_mask_probabilities(heads, features.arrays[GRIDS][array_row])
        return pad_to_source(probabilities, features.arrays[GRID_BOX][array_row])

    return add_mask_metrics(results, dataset, predict_mask, MASK_THRESHOLD)


def add_mask_metrics(
    results: ResultsT, dataset: Dataset, predict_mask: MaskPredictor, threshold: float
) -> ResultsT:
    """Add Dice scores and example figures to `results`, if any test case has a ground-truth mask.

    The output of `predict_mask` is binarised at `threshold`, at each image's original size. Dice is
    NaN for an empty ground-truth mask, since it could only be 0 or undefined; such cases are
    counted separately.
    """
    table, images, mask_paths = results.predictions, dataset.image_refs, list_case_masks(dataset)
    if not has_masks(dataset)[table.index].any():
        return results

    def load_masks(index: int) -> tuple[np.ndarray, np.ndarray]:
        row = table.index[index]
        ground_truth = read_mask(mask_paths[row], images[row], dataset.mask_values)
        probabilities = predict_mask(row, table["fold"].iloc[index])
        return threshold_probabilities(probabilities, ground_truth.shape, threshold), ground_truth

    def score_case(index: int) -> tuple[float, float, float]:
        if not mask_paths[table.index[index]]:
            return np.nan, np.nan, np.nan
        predicted, ground_truth = load_masks(index)
        dice = compute_dice(predicted, ground_truth) if ground_truth.any() else np.nan
        return dice, predicted.mean(), ground_truth.mean()

    scores = map_in_threads(score_case, range(len(table)))
    dice, areas, true_areas = np.transpose(list(track_progress(scores, "Segmenting", len(table))))
    table = table.assign(dice=dice, area_fraction=areas, true_area_fraction=true_areas)

    directory, examples = results.folder / FIGURES_DIRECTORY, []
    directory.mkdir(exist_ok=True)
    for number, index in enumerate(_select_examples(table["dice"]), 1):
        source, case, name = images[table.index[index]], table.iloc[index], f"outline-{number}.jpg"
        is_withheld = should_withhold_image(source, results.config.data)
        figure = _draw_masks(source, *load_masks(index), is_withheld)
        figure.save(directory / name, quality=90, subsampling=0)
        examples.append(
            {"id": case["id"], "dice": case["dice"], "image": name, "withheld": is_withheld}
        )
    return replace(
        results,
        predictions=table,
        metrics=_add_dice_summary(results.metrics, table),
        details=results.details | {"outlines": examples},
    )


def _select_examples(dice: pd.Series) -> np.ndarray:
    """Return the indices of example cases at evenly spaced ranks of `dice`, lowest score first.

    Cases whose Dice score is NaN are excluded.
    """
    ranking = np.argsort(dice.to_numpy(), kind="stable")[: dice.count()]
    ranks = np.linspace(0, len(ranking) - 1, min(_MAX_EXAMPLES, len(ranking)))
    return ranking[ranks.round().astype(int)]


def _draw_masks(
    source: ImageRef, predicted: np.ndarray, ground_truth: np.ndarray, is_withheld: bool
) -> Image.Image:
    """Return a thumbnail of `source` with both mask contours, or a coarse map if `is_withheld`."""
    image = Image.new("RGB", ground_truth.shape[::-1]) if is_withheld else open_image(source)
    image.thumbnail(_THUMBNAIL_SIZE)
    masks = [resize(mask, image.size[::-1]) > 0.5 for mask in (predicted, ground_truth)]
    # An image built from an array has none of the source file's comments and tags.
    if is_withheld:
        return Image.fromarray(draw_coarse_prediction(*masks))
    return Image.fromarray(draw_mask_contours(np.asarray(image), *masks))


def _add_dice_summary(metrics: dict[str, Any], predictions: pd.DataFrame) -> dict[str, Any]:
    """Return `metrics` with the mean Dice of `predictions`, and the counts of empty masks."""
    scored = predictions[predictions["dice"].notna()]
    empty = predictions[predictions["true_area_fraction"] == 0]
    summary = {
        "scored": len(scored),
        "missed": int((scored["dice"] == 0).sum()),
        "empty": len(empty),
        "empty_but_outlined": int((empty["area_fraction"] > 0).sum()),
    }
    if scored.empty:
        return metrics | {"masks": summary}
    true_areas = scored["true_area_fraction"]
    summary["dice_of_marking_all"] = (2 * true_areas / (1 + true_areas)).mean()
    mean_dice = estimate_mean(scored["dice"].to_numpy(), pd.factorize(scored["split_group"])[0])
    return metrics | {"test": metrics["test"] | {"dice": mean_dice}, "masks": summary}
