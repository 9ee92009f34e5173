"""The decision-tree and gradient-boosted-tree heads, whose trees are stored as arrays."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from sklearn.tree import DecisionTreeClassifier

from jbc import swarm
from jbc.classifiers.boosting import Tree, fit_boosted_trees
from jbc.classifiers.estimator_spec import EstimatorSpec, State, TrainingSample
from jbc.config.classifier import ClassifierOptions


def _pack_trees(trees: Sequence[Tree], bias: np.ndarray, max_depth: int) -> State:
    """Return an estimator state with the nodes of all `trees` concatenated into shared arrays.

    Both child indices of a leaf point to the leaf itself, so that every traversal has exactly
    `max_depth` steps.
    """
    node_counts = [len(tree.is_leaf) for tree in trees]
    roots = np.cumsum(node_counts) - node_counts
    nodes = Tree(*(np.concatenate(arrays) for arrays in zip(*trees, strict=True)))
    children = nodes.children + np.repeat(roots, node_counts)[:, None]
    node_indices = np.arange(sum(node_counts))
    return {
        "roots": roots,
        "feature": np.where(nodes.is_leaf, 0, nodes.feature),
        "threshold": nodes.threshold,
        "children": np.where(nodes.is_leaf[:, None], node_indices[:, None], children),
        "logits": nodes.logits,
        "bias": bias,
        "depth": np.array(max_depth),
    }


def _apply_trees(state: State, vectors: np.ndarray) -> np.ndarray:
    """Traverse all trees at once for `vectors` [n, D], and return the logits [n, classes]."""
    nodes = np.tile(state["roots"], (len(vectors), 1))
    for _ in range(int(state["depth"])):
        values = np.take_along_axis(vectors, state["feature"][nodes], axis=1)
        goes_right = values > state["threshold"][nodes]
        nodes = state["children"][nodes, goes_right.astype(int)]
    return state["bias"] + state["logits"][nodes].sum(1)


def _fit_decision_tree(sample: TrainingSample, options: ClassifierOptions, key: Array) -> State:
    seed = int(jax.random.key_data(key)[-1])
    model = DecisionTreeClassifier(max_depth=options.depth, random_state=seed)
    structure = model.fit(sample.vectors, sample.labels, sample.weights).tree_
    class_weights = structure.value[:, 0] * structure.weighted_n_node_samples[:, None]
    tree = Tree(
        is_leaf=structure.children_left < 0,
        feature=structure.feature,
        threshold=structure.threshold,
        children=np.column_stack([structure.children_left, structure.children_right]),
        # A pseudocount of 0.5 keeps the logits of a pure leaf finite.
        logits=np.log(class_weights + 0.5),
    )
    return _pack_trees([tree], np.zeros(sample.classes), structure.max_depth)


def _fit_boosted(sample: TrainingSample, options: ClassifierOptions, _: Array) -> State:
    trees, bias = fit_boosted_trees(sample, options)
    return _pack_trees(trees, bias, options.depth)


_BOOSTING_SPACE = swarm.Space(
    {
        "shrinkage": swarm.Log(0.01, 0.3),
        "leaf_l2": swarm.Log(0.01, 10),
        "positive_weight": swarm.Log(0.25, 4),
        "trees": swarm.Integer(10, 100),
    }
)
TREE = EstimatorSpec(_fit_decision_tree, _apply_trees, swarm.Space({"depth": swarm.Integer(1, 12)}))
BOOSTED = EstimatorSpec(_fit_boosted, _apply_trees, _BOOSTING_SPACE)
