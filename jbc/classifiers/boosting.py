"""Histogram-based gradient boosting on the cross-entropy loss (Ke et al. 2017, LightGBM).

The algorithm and the tree size limits match scikit-learn's `HistGradientBoostingClassifier`, which
a test uses as the oracle. That class is not used directly because its trees are private, so a run
could store the fitted model only as a pickle.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from jbc.classifiers.estimator_spec import TrainingSample, expand_binary_logits
from jbc.config.classifier import ClassifierOptions

_BIN_COUNT = 32
_MAX_LEAF_COUNT = 31
_MAX_MIN_LEAF_SIZE = 20
_MIN_LEAF_HESSIAN = 1e-3


class Tree(NamedTuple):
    """A binary tree, with one entry per node and the root first.

    A case descends to the left child if the case's value in column `feature` is at most
    `threshold`.
    """

    is_leaf: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    children: np.ndarray
    """The indices of the left and right child, [nodes, 2]."""
    logits: np.ndarray
    """The contribution of each leaf to the logits, [nodes, classes]."""


@dataclass
class _Node:
    """A node of a tree under construction.

    If `gain` is positive, `feature` and `last_left_bin` define the node's best split.
    """

    rows: np.ndarray
    depth: int
    value: float
    gain: float = 0
    feature: int = 0
    last_left_bin: int = 0
    children: tuple[int, int] | None = None


class _TreeGrower:
    """Grows regression trees, best split first, on the quantile-binned columns of `vectors`."""

    def __init__(self, vectors: np.ndarray, options: ClassifierOptions) -> None:
        row_count, column_count = vectors.shape
        self._options = options
        # The minimum leaf size scales with the data: a fixed 20 would allow no split of under 40
        # cases.
        self._min_leaf_size = int(np.clip(row_count // 10, 1, _MAX_MIN_LEAF_SIZE))
        self._edges = np.quantile(vectors, np.arange(1, _BIN_COUNT + 1) / _BIN_COUNT, axis=0).T
        self._bins = np.column_stack(
            [np.searchsorted(*pair) for pair in zip(self._edges, vectors.T, strict=True)]
        ).clip(max=_BIN_COUNT - 1)
        # One sparse product with this one-hot matrix gives the histograms of all columns.
        indices = (self._bins + _BIN_COUNT * np.arange(column_count)).ravel()
        self._one_hot = sparse.csr_array(
            (np.ones(len(indices)), indices, column_count * np.arange(row_count + 1)),
            shape=(row_count, column_count * _BIN_COUNT),
        )

    def grow(
        self, gradients: np.ndarray, hessians: np.ndarray, class_signs: np.ndarray
    ) -> tuple[Tree, np.ndarray]:
        """Fit one regression tree as a Newton step for `gradients` and `hessians` [n].

        Return the tree, whose logits are its leaf values times `class_signs` [classes], and the
        leaf value of each training row.
        """
        statistics = np.column_stack([gradients, hessians, np.ones(len(gradients))])
        root = _Node(np.arange(len(gradients)), depth=0, value=0.0)
        self._find_best_split(root, statistics)
        nodes, leaves = [root], [root]
        while len(leaves) < _MAX_LEAF_COUNT:
            parent = leaves.pop(int(np.argmax([leaf.gain for leaf in leaves])))
            if parent.gain <= 0:
                break
            goes_left = self._bins[parent.rows, parent.feature] <= parent.last_left_bin
            parent.children = len(nodes), len(nodes) + 1
            for rows in (parent.rows[goes_left], parent.rows[~goes_left]):
                value = self._compute_value(statistics[rows].sum(0))
                child = _Node(rows, parent.depth + 1, float(value))
                self._find_best_split(child, statistics)
                nodes.append(child)
                leaves.append(child)

        values = self._options.shrinkage * np.array([node.value for node in nodes])
        row_values = np.zeros(len(gradients))
        # Children follow their parents in `nodes`, so each row ends with the value of its leaf.
        for node, value in zip(nodes, values, strict=True):
            row_values[node.rows] = value
        tree = Tree(
            is_leaf=np.array([node.children is None for node in nodes]),
            feature=np.array([node.feature for node in nodes]),
            threshold=np.array([self._get_threshold(node) for node in nodes]),
            children=np.array([node.children or (0, 0) for node in nodes]),
            logits=values[:, None] * class_signs,
        )
        return tree, row_values

    def _compute_value(self, sums: np.ndarray) -> np.ndarray:
        """Return the leaf value (Newton step) for (gradient, Hessian, count) `sums` [..., 3]."""
        return -sums[..., 0] / (sums[..., 1] + self._options.leaf_l2 + 1e-15)

    def _find_best_split(self, node: _Node, statistics: np.ndarray) -> None:
        """Store the split of highest gain in `node.gain`, `node.feature` and `node.last_left_bin`.

        `statistics` [n, 3] contains each row's gradient, Hessian and count.
        """
        if node.depth == self._options.depth or len(node.rows) < 2 * self._min_leaf_size:
            return
        node_statistics = statistics[node.rows]
        histograms = self._one_hot[node.rows].T @ node_statistics
        left = histograms.reshape(-1, _BIN_COUNT, 3).cumsum(1)
        total = node_statistics.sum(0)
        right = total - left
        gains = (
            total[0] * node.value
            - left[..., 0] * self._compute_value(left)
            - right[..., 0] * self._compute_value(right)
        )
        smaller = np.minimum(left, right)
        is_allowed = (smaller[..., 1] >= _MIN_LEAF_HESSIAN) & (
            smaller[..., 2] >= self._min_leaf_size
        )
        gains = np.where(is_allowed, gains, 0)
        node.gain = float(gains.max())
        node.feature, node.last_left_bin = divmod(int(gains.argmax()), _BIN_COUNT)

    def _get_threshold(self, node: _Node) -> float:
        """Return the bin edge midway between the last left bin and the next occupied bin."""
        if node.children is None:
            return 0
        column = self._bins[:, node.feature]
        next_bin = column[column > node.last_left_bin].min()
        return self._edges[node.feature, (node.last_left_bin + next_bin) // 2]


def fit_boosted_trees(
    sample: TrainingSample, options: ClassifierOptions
) -> tuple[list[Tree], np.ndarray]:
    """Fit boosted trees to `sample`, and return the trees and the bias [classes].

    A case's logits are the bias plus the sum of the trees' outputs.
    """
    is_binary = sample.classes == 2
    is_positive = sample.labels == sample.classes - 1
    weights = sample.weights * np.where(is_positive, options.positive_weight, 1.0)
    targets = np.eye(sample.classes)[sample.labels]
    log_priors = np.log(np.average(targets, axis=0, weights=weights))
    if is_binary:
        # Two classes need only one tree per round, for the log-odds of the second class.
        targets, bias = targets[:, 1:], log_priors[1:] - log_priors[0]
    else:
        bias = log_priors - log_priors.mean()
    class_signs = expand_binary_logits(np.eye(len(bias)))

    grower, trees = _TreeGrower(sample.vectors, options), []
    logits = np.tile(bias, (len(targets), 1))
    for _ in range(options.trees):
        probabilities = special.expit(logits) if is_binary else special.softmax(logits, axis=1)
        # Sums of float32 values are exact in float64, so equivalent splits tie exactly.
        gradients = (weights[:, None] * (probabilities - targets)).astype(np.float32)
        hessians = (weights[:, None] * probabilities * (1 - probabilities)).astype(np.float32)
        for output, signs in enumerate(class_signs):
            tree, row_values = grower.grow(gradients[:, output], hessians[:, output], signs)
            trees.append(tree)
            logits[:, output] += row_values
    return trees, bias @ class_signs
