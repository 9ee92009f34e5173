"""Segment lesions from the tokens of a frozen trunk.

Three networks are first trained with a different third of the patients held out, which produces an
out-of-fold mask for every training image. The networks are then fine-tuned on all patients, and the
ensemble of the three segments new images.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.tokens import GRIDS
from jbc.errors import InputError
from jbc.runtime.cache import allocate_scratch_array
from jbc.segmentation.network import (
    Batch,
    MaskNetwork,
    Params,
    compute_mask_logits,
    init_network_params,
    train_network,
)
from jbc.splitting.splits import assign_folds

GROUND_TRUTH_MASKS = "truth.masks"
"""The name of the array [n, 4 × rows, 4 × columns] of ground-truth foreground fractions.

The values are NaN for a case that has no mask.
"""
MASK_THRESHOLD = 0.4
"""The probability above which a token head's output is foreground.

The threshold is below 0.5, because averaging networks that disagree lowers the probabilities.
"""
_NETWORK = MaskNetwork(width=48, dilations=(1, 2, 4), use_global_context=True)
_MEMBER_COUNT = 3
_COMPONENT_COUNT = 192
_PCA_SAMPLE_SIZE = 8000
_LEARNING_RATE = 6e-3
_BATCH_SIZE = 8
_DROPOUT_RATE = 0.2
_EPOCH_COUNT = 10
_MIN_STEP_COUNT = 450
_MAX_STEP_COUNT = 3000


class _CaseReader:
    """Reads a feature one case at a time, since the whole array may not fit in memory."""

    def __init__(self, features: FeatureSet, name: str) -> None:
        self._array = features.arrays[name]
        self._rows = features.rows

    def __getitem__(self, row: int) -> np.ndarray:
        return np.asarray(self._array[self._rows[row]])


def fit(
    features: FeatureSet, groups: np.ndarray, steps: int, rng: np.random.Generator
) -> tuple[Params, list[Params]]:
    """Train the ensemble on the `GRIDS` and `GROUND_TRUTH_MASKS` of `features`.

    Args:
        features: The features of n training cases.
        groups: The split group of each case, [n].
        steps: The training steps per network, or 0 to derive the count from the number of masks.
        rng: The source of the fold assignment, initial parameters and batches.

    Returns:
        The ensemble's state, and for each case a state that was trained without that case's group.
    """
    grids, masks = _CaseReader(features, GRIDS), _CaseReader(features, GROUND_TRUTH_MASKS)
    areas = np.array([masks[row].sum(dtype=float) for row in range(len(features))])
    folds = _assign_member_folds(areas, groups, rng)
    annotated_rows = np.flatnonzero(~np.isnan(areas))
    projection = _fit_projection(grids, annotated_rows, rng)
    cell_grid = _project_cases(projection, grids, annotated_rows)

    def train_member(params: Params, indices: np.ndarray, step_count: int, rate: float) -> Params:
        def sample_batch() -> Batch:
            return _sample_batch(cell_grid, masks, annotated_rows, indices, rng)

        return train_network(_NETWORK, params, sample_batch, step_count, rate)

    default_steps = _EPOCH_COUNT * len(annotated_rows) / _BATCH_SIZE
    steps = steps or int(np.clip(default_steps, _MIN_STEP_COUNT, _MAX_STEP_COUNT))
    fine_tuning_steps = steps // 3
    members, fold_states = {}, []
    for fold in range(_MEMBER_COUNT):
        params = init_network_params(_NETWORK, cell_grid.shape[-1], rng)
        training_indices = np.flatnonzero(folds[annotated_rows] != fold)
        params = train_member(params, training_indices, steps - fine_tuning_steps, _LEARNING_RATE)
        fold_states.append(projection | {"members": {"member0": params}})
        members[f"member{fold}"] = train_member(
            params, np.arange(len(annotated_rows)), fine_tuning_steps, 2 * _LEARNING_RATE / 3
        )
    return projection | {"members": members}, [fold_states[fold] for fold in folds]


def predict_mask_probabilities(states: Sequence[Params], grids: np.ndarray) -> np.ndarray:
    """Return one image's foreground probabilities, averaged over the members of all `states`.

    `grids` [2, rows, columns, D] contains the tokens of the original and the mirrored image. The
    result is [4 × rows, 4 × columns].
    """
    maps = []
    for state in states:
        cell_grid = _project_tokens({"mean": state["mean"], "axes": state["axes"]}, grids)
        maps += [_predict_member(params, cell_grid) for params in state["members"].values()]
    return np.mean(jax.device_get(maps), axis=0)


def _assign_member_folds(
    areas: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return, for each case, the index of the ensemble member that excludes the case, [n].

    `areas` [n] are the areas of the cases' masks, and `groups` [n] are the cases' split groups.
    """
    lesion_groups = np.unique(groups[areas > 0])
    if len(lesion_groups) < 2:
        raise InputError(
            "Training a mask network requires at least 2 training patients with a non-empty mask, "
            f"but the data has {len(lesion_groups)}. Add masks of more patients.",
            code="too_few_mask_patients",
        )
    # Stratifying by the presence of a lesion gives every member foreground examples.
    has_lesion = np.isin(groups, lesion_groups).astype(int)
    return assign_folds(has_lesion, groups, _MEMBER_COUNT, rng)


def _fit_projection(grids: _CaseReader, rows: np.ndarray, rng: np.random.Generator) -> Params:
    """Return the mean and axes of a partially whitened PCA of the standardised tokens of `rows`.

    Projecting the tokens onto these axes reduces the training cost.
    """
    rows = rng.permutation(rows)[:_PCA_SAMPLE_SIZE]
    samples = []
    for row in rows:
        tokens = grids[row][0]
        tokens = tokens.reshape(-1, tokens.shape[-1])
        samples.append(rng.choice(tokens, _PCA_SAMPLE_SIZE // len(rows)))
    sample = np.vstack(samples).astype(np.float32)
    mean, std = sample.mean(0), sample.std(0) + 1e-3
    standardised = (sample - mean) / std
    covariance = standardised.T @ standardised / len(sample)
    variances, axes = scipy.linalg.eigh(covariance, driver="evd")
    component_stds = np.sqrt(variances[-_COMPONENT_COUNT:].clip(1e-4))
    axes = axes[:, -_COMPONENT_COUNT:] / np.sqrt(component_stds * component_stds.mean())
    return {"mean": mean, "axes": axes / std[:, None]}


def _project_cases(projection: Params, grids: _CaseReader, rows: np.ndarray) -> np.ndarray:
    """Project the tokens of `rows` to float16 [len(rows), 2, height, width, components]."""
    shape = (len(rows), *_project_tokens(projection, grids[0]).shape)
    cell_grid = allocate_scratch_array(shape, np.dtype(np.float16))
    for index, row in enumerate(rows.tolist()):
        cell_grid[index] = _project_tokens(projection, grids[row])
    return cell_grid


def _sample_batch(
    cell_grid: np.ndarray,
    masks: _CaseReader,
    rows: np.ndarray,
    indices: np.ndarray,
    rng: np.random.Generator,
) -> Batch:
    """Sample a batch from `cell_grid[indices]`, with random mirroring and channel dropout.

    `rows` maps an index of `cell_grid` to the corresponding row of `masks`.
    """
    batch_indices = rng.choice(indices, _BATCH_SIZE)
    flip_indices = rng.integers(2, size=_BATCH_SIZE)
    targets = [
        np.fliplr(masks[row]) if is_mirrored else masks[row]
        for row, is_mirrored in zip(rows[batch_indices], flip_indices, strict=True)
    ]
    keep_mask = rng.random((_BATCH_SIZE, 1, 1, cell_grid.shape[-1])) > _DROPOUT_RATE
    inputs = _apply_dropout(cell_grid[batch_indices, flip_indices], keep_mask)
    return inputs, np.array(targets, np.float32)


@jax.jit
def _project_tokens(projection: Params, grids: Array) -> Array:
    return ((grids - projection["mean"]) @ projection["axes"]).astype(jnp.float16)


@jax.jit
def _apply_dropout(cell_grid: Array, keep_mask: Array) -> Array:
    return cell_grid.astype(jnp.float32) * keep_mask / (1 - _DROPOUT_RATE)


@jax.jit
def _predict_member(params: Params, cell_grid: Array) -> Array:
    """Return one network's foreground probabilities, averaged over both orientations of an image.

    `cell_grid` [2, ...] contains the cells of the original and the mirrored image.
    """
    logits = compute_mask_logits(_NETWORK, params, cell_grid.astype(jnp.float32))
    original, mirrored = jax.nn.sigmoid(logits)
    return (original + mirrored[:, ::-1]) / 2
