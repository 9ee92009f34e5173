"""The base class of every option table in a config."""

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """An immutable option table that rejects unknown keys and non-finite numbers.

    Instances are hashable, so they can be static arguments of `jax.jit`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
