"""The Flax module that gradient descent trains: an optional trunk, cascaded block and head."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jbc.config.network import NetworkOptions
from jbc.config.trunk import select_stages
from jbc.encoders.feature_keys import FIRST_VIEW_MAPS, PIXELS
from jbc.encoders.feature_set import FeatureSet
from jbc.nn import CascadedBlock, FuzzyScoring, TwoLabelHead
from jbc.nn.fuzzy import Rules, compute_fuzzy_scores
from jbc.nn.pooling import pool_stages
from jbc.nn.trunks import Trunk
from jbc.nn.weights import Variables
from jbc.runtime.devices import is_on_cpu
from jbc.runtime.padding import choose_batch_size

_FROZEN_INFERENCE_BATCH_SIZE = 128
_CPU_TRUNK_INFERENCE_BATCH_SIZE = 8


class Batch(NamedTuple):
    """The input of a `Network`."""

    vector: ArrayLike
    """The scaled feature vectors, [B, D]."""
    images: Any = None
    """The pixels for a trained trunk, or a frozen trunk's feature maps for the cascaded block."""


class Network(nn.Module):
    """Maps a `Batch` to logits [B, labels, classes].

    The input of the final dense layer is `batch.vector`, then the pooled trunk, then the pooled
    cascaded block. The final layer's kernel is initialised to zero, so no input affects the logits
    before training. If `hidden` is positive, a hidden layer of that width precedes the final layer.
    """

    options: NetworkOptions
    classes: int
    hidden: int = 0
    trunk: Trunk | None = None
    """The trunk to train, or None if the features come from frozen trunks."""

    @property
    def image_feature(self) -> str:
        """The name of the feature in `Batch.images`, or "" if the network has no image input."""
        if self.trunk:
            return PIXELS
        return FIRST_VIEW_MAPS if self.options.cascade_width else ""

    @nn.nowrap
    def gather(self, vectors: np.ndarray, features: FeatureSet, rows: np.ndarray) -> Batch:
        """Return the batch with the `rows` of `vectors` [n, D] and of `features`."""
        images = features.take(rows)[self.image_feature] if self.image_feature else None
        return Batch(vectors[rows], images)

    @nn.nowrap
    def iter_batches(
        self, vectors: np.ndarray, features: FeatureSet, rows: np.ndarray
    ) -> Iterator[Batch]:
        """Yield inference batches of one shape. The last batch is padded by repeating `rows`."""
        if not self.trunk:
            batch_size = _FROZEN_INFERENCE_BATCH_SIZE
        elif is_on_cpu():
            batch_size = _CPU_TRUNK_INFERENCE_BATCH_SIZE
        else:
            batch_size = choose_batch_size(features.take(rows[:1])[PIXELS].shape[1:3])
        for batch_rows in np.resize(rows, (math.ceil(len(rows) / batch_size), batch_size)):
            yield self.gather(vectors, features, batch_rows)

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False, headless: bool = False) -> Array:
        """Return the centred logits, or if `headless` is true, the input vector of the head."""
        options, embeddings, feature_maps = self.options, [batch.vector], batch.images
        if self.trunk:
            trunk = self.trunk.build_module(options.high_pass).clone(parent=self, name="trunk")
            stages = trunk(jnp.asarray(batch.images) / 255, train).grids
            embeddings.append(pool_stages(select_stages(stages, options.stages)))
            feature_maps = stages[-1]
        if options.cascade_width:
            projection = nn.Dense(options.cascade_width, name="narrow")
            projected_maps = projection(feature_maps.astype(jnp.float32))
            block = CascadedBlock(options.cascade_width, name="cascade")
            embeddings.append(pool_stages([block(projected_maps, train)]))
        vector = jnp.concatenate(embeddings, axis=-1)
        if headless:
            return vector
        if self.hidden:
            layer = nn.Dense(self.hidden, kernel_init=nn.initializers.he_normal(), name="hidden")
            vector = nn.relu(layer(vector))
        head_kwargs: dict[str, Any] = {"kernel_init": nn.initializers.zeros, "name": "scoring"}
        head = (
            TwoLabelHead(**head_kwargs)
            if options.two_labels
            else FuzzyScoring(self.classes, labels=(1,), **head_kwargs)
        )
        return head(vector).logits

    @nn.nowrap
    def scale_trunk_updates(self, updates: Variables) -> Variables:
        """Return `updates` with a pretrained trunk's entries scaled by `fine_tuning_rate_scale`."""
        if not self.trunk or self.options.weights == "random":
            return updates
        scale = self.trunk.fine_tuning_rate_scale
        return {**updates, "trunk": jax.tree.map(lambda update: scale * update, updates["trunk"])}

    @nn.nowrap
    def score(self, params: Variables, logits: Array, temperature: ArrayLike, fuzzy: Any) -> Array:
        """Convert `logits` to log-probabilities, by the fuzzy rules or by a softmax.

        `fuzzy` may be a traced boolean, so that the warm-up needs no separate compilation.
        """
        rules = Rules(**params["scoring"]["rules"])
        scores = compute_fuzzy_scores(logits, rules, temperature)
        return jnp.where(fuzzy, scores.log_probabilities, jax.nn.log_softmax(logits / temperature))
