"""The recurrent network of the BPBRW method, which converts its input to greyscale."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jbc.nn.trunks.base import Trunk


class RowLSTM(nn.Module):
    """An LSTM over the rows of a standardised image, whose outputs form a grid [B, rows, 1, units].

    The gates are in PyTorch's order: input, forget, cell, output.
    """

    units: int = 64

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> tuple[Array]:
        rows = nn.standardize(images.mean(-1), axis=(1, 2)).swapaxes(0, 1)
        forget_bias = nn.initializers.constant(jnp.repeat(jnp.array([0.0, 1, 0, 0]), self.units))
        # The input projection of all the rows is one matrix product, outside the scan.
        inputs = nn.Dense(4 * self.units, bias_init=forget_bias, name="input")(rows)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (self.units, 4 * self.units))

        def update_state(
            state: tuple[Array, Array], row: Array
        ) -> tuple[tuple[Array, Array], Array]:
            hidden, cell = state
            input_gate, forget_gate, candidate, output_gate = jnp.split(
                row + hidden @ kernel, 4, axis=-1
            )
            cell = nn.sigmoid(forget_gate) * cell + nn.sigmoid(input_gate) * jnp.tanh(candidate)
            hidden = nn.sigmoid(output_gate) * jnp.tanh(cell)
            return (hidden, cell), hidden

        zeros = jnp.zeros((len(images), self.units), inputs.dtype)
        _, outputs = jax.lax.scan(update_state, (zeros, zeros), inputs)
        return (outputs.swapaxes(0, 1)[:, :, None],)


@dataclass(frozen=True, kw_only=True)
class LstmTrunk(Trunk):
    """The trunk (backbone) whose network is `RowLSTM`, an LSTM over the rows of an image."""

    family = "lstm"
    always_trained = True

    def network(self) -> RowLSTM:
        return RowLSTM()
