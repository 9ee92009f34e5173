"""The training loop that all networks share.

A Python loop runs the steps, because on a CPU a convolution's gradient is far slower in `lax.scan`.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array

from jbc.classifiers import steps
from jbc.classifiers.augment import augment, shift
from jbc.classifiers.cases import InnerFolds
from jbc.classifiers.linear import estimate_leading_spectrum
from jbc.classifiers.network import Batch, Network
from jbc.classifiers.steps import Hyperparameters, TrainState
from jbc.classifiers.training_checkpoints import EpochResult, TrainingCheckpointer
from jbc.config.training import TrainingOptions
from jbc.encoders.feature_keys import is_view_name
from jbc.nn.weights import Variables
from jbc.runtime.padding import pad_to, round_to_bucket
from jbc.runtime.progress import track_progress
from jbc.runtime.randomness import create_numpy_rng
from jbc.runtime.threads import raise_if_cancelled


def stack_hyperparameters(candidates: Iterable[TrainingOptions]) -> Hyperparameters:
    """Return the hyperparameters of `candidates` as float32 arrays of shape [candidates]."""
    rows = [[getattr(options, name) for name in Hyperparameters._fields] for options in candidates]
    return Hyperparameters(*np.array(rows, np.float32).T)


@dataclass(frozen=True)
class Training:
    """A vectorised training loop with one network per hyperparameter candidate and fold.

    On frozen features, epoch 0 is the mean of one linear probe per trunk. An MLP or a trained
    trunk has warm-up epochs instead, unless `options.linear_start` applies.
    """

    network: Network
    options: TrainingOptions
    folds: InnerFolds
    trunk_variables: Variables | None = None
    """The initial weights of a trained trunk, or None for a random initialisation."""

    @property
    def starts_linear(self) -> bool:
        """Whether the final layer is initialised from a linear probe."""
        if self.network.hidden:
            return False
        if not self.network.trunk:
            return True
        return self.options.linear_start and bool(self.folds.column_mask.any())

    def iter_checkpoints(
        self,
        hyperparameters: Hyperparameters | None = None,
        checkpointer: TrainingCheckpointer | None = None,
    ) -> Iterator[EpochResult]:
        """Train, and yield the result of each epoch from the end of any warm-up.

        Training stops early when no candidate has improved for `options.patience` epochs, or when
        all candidates have diverged. By default, `options` is the only candidate.
        """
        hyperparameters = hyperparameters or stack_hyperparameters([self.options])
        results = self._iter_results(hyperparameters, checkpointer or TrainingCheckpointer())
        best_losses, best_epoch = np.full(len(hyperparameters.l2), np.inf), None
        for result in results:
            yield result
            if best_epoch is None or (result.validation.loss < best_losses).any():
                best_epoch = result.epoch
            best_losses = np.minimum(best_losses, result.validation.loss)
            has_diverged = result.epoch > 0 and np.isnan(result.training_loss).all()
            if has_diverged or result.epoch == best_epoch + self.options.patience:
                return

    def train_until_epoch(self, last_epoch: int, checkpointer: TrainingCheckpointer) -> Variables:
        """Train without validation, and return the variables after `last_epoch` epochs."""
        epochs = self._iter_epochs(stack_hyperparameters([self.options]), checkpointer)
        return next(state.variables for epoch, state, _ in epochs if epoch == last_epoch)

    def _iter_results(
        self, hyperparameters: Hyperparameters, checkpointer: TrainingCheckpointer
    ) -> Iterator[EpochResult]:
        """Yield the results that `checkpointer` restored, then train and validate later epochs."""
        yield from checkpointer.history
        for epoch, state, training_loss in self._iter_epochs(hyperparameters, checkpointer):
            validation = self.folds.evaluate(self._predict_validation_rows(state))
            result = EpochResult(epoch, state.variables, training_loss, validation)
            checkpointer.record(result)
            yield result

    def _iter_epochs(
        self, hyperparameters: Hyperparameters, checkpointer: TrainingCheckpointer
    ) -> Iterator[tuple[int, TrainState, np.ndarray]]:
        """Yield the epoch number, state and training loss, from the end of any warm-up.

        Epochs that were completed before `checkpointer` was saved are skipped.
        """
        options = self.options
        init_key, order_key = jax.random.split(self.folds.key)
        rng = create_numpy_rng(order_key)
        candidate_count = len(hyperparameters.l2)
        warmup_count = 0
        if not self.starts_linear:
            warmup_count = min(options.warmup_epochs, math.ceil(options.epochs / 2))
        completed_count, state = checkpointer.resume(
            self._init_state(candidate_count, init_key), rng
        )
        if completed_count == 0 or completed_count < warmup_count:
            training_loss = np.full(candidate_count, np.nan)
            for epoch in range(completed_count, warmup_count):
                checkpointer.save(epoch, state, rng)
                state, training_loss = self._train_epoch(state, hyperparameters, epoch, rng, False)
                if np.isnan(training_loss).all():
                    break
            state = self._init_scoring_layer(state, hyperparameters)
            yield warmup_count, state, training_loss
        fuzzy = self.network.options.fuzzy
        for epoch in range(max(completed_count, warmup_count), options.epochs):
            checkpointer.save(epoch, state, rng)
            state, training_loss = self._train_epoch(state, hyperparameters, epoch, rng, fuzzy)
            yield epoch + 1, state, training_loss

    def _init_state(self, candidate_count: int, key: Array) -> TrainState:
        """Return a random `TrainState` for all candidates and folds, with any pretrained trunk."""
        network, folds = self.network, self.folds
        shape = (candidate_count, len(folds.training_mask))
        example = network.gather(folds.vectors, folds.cases.features, np.arange(1))
        state = steps.init_state(
            network, self.options.optimizer, shape, key, example, self.trunk_variables
        )
        return steps.mask_hidden_kernel(state, folds.column_mask) if network.hidden else state

    def _init_scoring_layer(
        self, state: TrainState, hyperparameters: Hyperparameters
    ) -> TrainState:
        """Return `state` with the fuzzy rules fitted to the logits of the training rows.

        If `starts_linear` is true, a linear probe is fitted first and becomes the final layer.
        Otherwise, the logits come from the warmed-up network.
        """
        folds = self.folds
        targets, weights = _pad_rows(folds.cases.targets), _pad_rows(folds.weights, axis=1)
        if self.starts_linear:
            vectors, solutions = _pad_rows(folds.vectors), []
            for column_mask in _split_columns_by_trunk(folds):
                spectrum = estimate_leading_spectrum(folds.vectors, column_mask.max(0))
                problem = vectors, targets, weights, column_mask, hyperparameters.l2
                solutions.append(steps.solve_linear(*problem, spectrum, folds.cases.classes))
            dense, logits = jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *solutions)
            state = steps.set_linear_solution(state, dense)
        else:
            fold_count, case_count = folds.training_mask.shape
            rows = np.arange(case_count)
            fold_logits = [self._predict(state, index, rows)[0] for index in range(fold_count)]
            logits = _pad_rows(np.stack(fold_logits, axis=1), axis=2)
        rules = steps.fit_member_rules(logits, targets, weights, hyperparameters.fuzzy_width)
        return steps.set_fuzzy_rules(state, rules)

    def _train_epoch(
        self,
        state: TrainState,
        hyperparameters: Hyperparameters,
        epoch: int,
        rng: np.random.Generator,
        fuzzy: bool,
    ) -> tuple[TrainState, np.ndarray]:
        """Train for one epoch. Return the state, and the last fold's mean loss per candidate."""
        network, options, folds = self.network, self.options, self.folds
        order = rng.permutation(np.flatnonzero(folds.training_mask.any(0)))
        batch_size = min(options.batch_size, len(order))
        # The last batch is padded with rows of the first, so that every step has the same shape.
        batches = np.resize(order, (math.ceil(len(order) / batch_size), batch_size))
        batch_iterator = track_progress(batches, f"Epoch {epoch + 1}") if network.trunk else batches
        losses: list[Array] = []
        for step, rows in enumerate(batch_iterator):
            raise_if_cancelled()
            progress = (epoch + step / len(batches)) / options.epochs
            cosine_decay = (1 + math.cos(math.pi * progress)) / 2
            state, loss = steps.train_step(
                network,
                options.optimizer,
                state,
                hyperparameters,
                self._build_augmented_batch(rows, rng),
                folds.cases.targets[rows],
                folds.weights[:, rows],
                folds.column_mask,
                cosine_decay,
                fuzzy,
            )
            # Blocking on the previous step lets the host build a batch while the device computes.
            jax.block_until_ready(losses[-1:])
            losses.append(loss)
        total_loss = np.sum(jax.device_get(losses), axis=0)[:, -1]
        return state, total_loss / folds.weights[-1, batches].sum()

    def _build_augmented_batch(self, rows: np.ndarray, rng: np.random.Generator) -> Batch:
        vector, images = self.network.gather(self.folds.vectors, self.folds.cases.features, rows)
        if self.options.augment and self.network.image_feature:
            images = augment(images, rng, self.options.upright)
        if self.options.shift and self.network.trunk:
            images = shift(images, rng, self.options.shift)
        return Batch(vector, images)

    def _predict_validation_rows(self, state: TrainState) -> np.ndarray:
        """Return the out-of-fold log-probabilities of the validation rows.

        Each row is scored by the first fold that excludes the row from training.
        """
        rows = self.folds.validation_rows
        fold_indices = (~self.folds.training_mask[:, rows]).argmax(0)
        log_probs = [
            self._predict(state, index, rows[fold_indices == index])[1]
            for index in np.unique(fold_indices).tolist()
        ]
        original_order = fold_indices.argsort(kind="stable").argsort()
        return np.concatenate(log_probs, axis=2)[:, :, original_order]

    def _predict(self, state: TrainState, fold_index: int, rows: np.ndarray) -> list[np.ndarray]:
        """Return one fold's logits and log-probabilities for `rows`, as `steps.evaluate` does."""
        batches = self.network.iter_batches(self.folds.vectors, self.folds.cases.features, rows)
        outputs = [
            steps.evaluate(self.network, state.variables, batch, fold_index) for batch in batches
        ]
        return [
            np.concatenate(arrays, axis=-3)[..., : len(rows), :, :]
            for arrays in zip(*outputs, strict=True)
        ]


def _pad_rows(array: np.ndarray, axis: int = 0) -> np.ndarray:
    """Zero-pad `axis` to a bucket size, so that datasets of similar size share one compilation."""
    return pad_to(array, *array.shape[:axis], round_to_bucket(array.shape[axis], 512, 2))


def _split_columns_by_trunk(folds: InnerFolds) -> list[np.ndarray]:
    """Return the column mask [folds, D] of each frozen trunk's linear probe.

    Columns that belong to no trunk, such as handcrafted features, are part of every probe.
    """
    scaling = folds.scaling
    view_names = [name for name in scaling.layout if is_view_name(name)]
    if scaling.projects or not view_names:
        return [folds.column_mask]
    view_indices = np.full(folds.column_mask.shape[1], -1)
    for index, name in enumerate(view_names):
        view_indices[scaling.get_slice(name)] = index
    return [
        folds.column_mask & np.isin(view_indices, (-1, index)) for index in range(len(view_names))
    ]
