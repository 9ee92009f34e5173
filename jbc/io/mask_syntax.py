"""Parse the values of `--mask-value` and `data.mask_values`."""

import re
from collections.abc import Iterable

MaskValue = int | str
"""A gray value or palette index, or a colour such as "#ff0000"."""


def parse_mask_values(values: object) -> tuple[MaskValue, ...]:
    """Return the mask values in `values`: one value, an iterable or a comma-separated string."""
    if isinstance(values, str):
        values = values.split(",")
    mask_values: list[MaskValue] = []
    for value in values if isinstance(values, Iterable) else [values]:
        text = str(value).strip().casefold()
        if re.fullmatch(r"-?[0-9]{1,10}", text):
            mask_values.append(int(text))
        elif re.fullmatch(r"#[0-9a-f]{6}", text):
            mask_values.append(text)
        else:
            raise ValueError(
                f"a mask value must be an integer or a colour such as #ff0000, but is {text!r}"
            )
    return tuple(mask_values)
