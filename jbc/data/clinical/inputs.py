"""Normalise clinical covariates that are passed as arguments, as opposed to read from a table."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from jbc.data.clinical.values import normalize_covariate_value
from jbc.data.csv.parsing import normalize_column_name
from jbc.errors import InputError, format_suggestion

CovariateInput: TypeAlias = Mapping[str, Any] | pd.DataFrame
"""Covariates by column name. Each value is a scalar for all instances, or a per-instance sequence.
"""


def normalize_covariate_input(
    expected_names: Sequence[str], inputs: CovariateInput | None, ids: Sequence[str]
) -> pd.DataFrame:
    """Return the columns of `inputs` as normalised strings, indexed by `ids`.

    Each column is renamed to the match in `expected_names`. Any other column is ignored in
    a data frame, and raises `InputError` in a mapping.
    """
    name_by_key = {normalize_column_name(name): name for name in expected_names}
    covariates = pd.DataFrame(index=ids)
    if inputs is None:
        return covariates
    for name, value in inputs.items():
        expected_name = name_by_key.get(normalize_column_name(str(name)))
        if expected_name is None:
            if isinstance(inputs, pd.DataFrame):
                continue
            hint = "The model was trained without --with."
            if expected_names:
                hint = format_suggestion(name, expected_names)
            raise InputError(
                f"The model has no covariate column '{name}'. {hint}", code="unknown_covariate"
            )
        values = list(value) if np.ndim(value) else [value] * len(ids)
        if len(values) != len(ids):
            raise InputError(
                f"The covariate '{name}' has {len(values)} values, but there are {len(ids)} "
                "inputs. Pass one value, or one for each input.",
                code="covariate_count_mismatch",
            )
        covariates[expected_name] = [normalize_covariate_value(item) for item in values]
    return covariates
