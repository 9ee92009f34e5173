"""Parse and validate the options of `POST /predict`."""

from collections.abc import Iterable, Sequence
from typing import Self

from pydantic import Field, ValidationError
from pydantic.json_schema import SkipJsonSchema

from jbc.data.csv.parsing import normalize_column_name
from jbc.errors import InputError, format_suggestion, format_truncated_list
from jbc.io.lesions import Origin
from jbc.options import Options

_COVARIATE_PREFIX = "with."


class RequestOptions(Options):
    """The options of one request, from the query string and the form fields."""

    heat_map: bool = Field(
        True, description="Whether to include the heatmap. False reduces the latency."
    )
    x: float | None = Field(
        None, description="The x coordinate of the lesion's centre, in pixels from the left."
    )
    y: float | None = Field(
        None, description="The y coordinate of the lesion's centre, in pixels from `origin`."
    )
    radius: float | None = Field(None, description="The lesion's radius in pixels.")
    origin: Origin | None = Field(
        None, description="The origin of `x` and `y`. Default: the training data's origin."
    )
    cropped: bool = Field(
        False, description="Whether the image is a lesion crop, which requires no position."
    )
    columns: SkipJsonSchema[dict[str, str]] = Field({})
    """The clinical covariates by name. In a request, each covariate is a separate parameter."""

    @classmethod
    def parse(
        cls, parameters: Iterable[tuple[str, str]], covariate_names: Sequence[str] = ()
    ) -> Self:
        """Return the options in (name, value) `parameters`. All `covariate_names` are required."""
        values: dict[str, str] = {}
        for name, value in parameters:
            key = _resolve_parameter_name(name, covariate_names)
            # A form also submits its empty fields, which must not conflict with a value.
            if value and values.get(key, "") not in ("", value):
                raise InputError(
                    f"The option {key} is repeated with different values. Pass the option once.",
                    code="conflicting_option_values",
                )
            values[key] = value or values.get(key, "")
        _require_covariates(covariate_names, values)
        covariates = {name: values.pop(_COVARIATE_PREFIX + name) for name in covariate_names}
        fields = {name: value for name, value in values.items() if value}
        try:
            return cls.model_validate({**fields, "columns": covariates})
        except ValidationError as error:
            messages = (f"{detail['loc'][0]}: {detail['msg']}." for detail in error.errors())
            raise InputError(" ".join(messages), code="invalid_option_value") from None

    def get_lesion(self) -> tuple[float, ...] | None:
        """Return (x, y, radius), or None if the request has no lesion position."""
        position = tuple(value for value in (self.x, self.y, self.radius) if value is not None)
        if len(position) not in (0, 3):
            missing_names = [name for name in ("x", "y", "radius") if getattr(self, name) is None]
            raise InputError(
                "A lesion position requires all three of x, y and radius, but the request lacks "
                f"{' and '.join(missing_names)}.",
                code="incomplete_lesion",
            )
        if position and self.cropped:
            raise InputError(
                "Pass either x, y and radius or cropped=true, not both. The request has "
                f"x={self.x:g}, y={self.y:g}, radius={self.radius:g} and cropped=true.",
                code="conflicting_options",
            )
        return position or None


def get_covariate_option(name: str) -> str:
    """Return the request parameter that sets the covariate `name`.

    The parameter has the prefix "with." if `name` is also a field of `RequestOptions`.
    """
    return _COVARIATE_PREFIX + name if name in RequestOptions.model_fields else name


def _resolve_parameter_name(name: str, covariate_names: Sequence[str]) -> str:
    """Return the canonical form of the request parameter `name`.

    A field of `RequestOptions` is unchanged, and one of `covariate_names` becomes "with.NAME".
    Any other name raises `InputError`.
    """
    fixed_names = [field for field in RequestOptions.model_fields if field != "columns"]
    if name in fixed_names:
        return name
    covariate_by_key = {
        normalize_column_name(prefix + covariate): covariate
        for covariate in covariate_names
        for prefix in ("", _COVARIATE_PREFIX)
    }
    key = normalize_column_name(name)
    if key not in covariate_by_key:
        valid_names = fixed_names + [get_covariate_option(item) for item in covariate_names]
        raise InputError(
            f"Unknown option '{name}'. {format_suggestion(name, valid_names)}",
            code="unknown_option",
        )
    return _COVARIATE_PREFIX + covariate_by_key[key]


def _require_covariates(names: Sequence[str], values: dict[str, str]) -> None:
    """Raise `InputError` if any covariate in `names` is not a key of `values`."""
    missing_names = [name for name in names if _COVARIATE_PREFIX + name not in values]
    if missing_names:
        example = "&".join(f"{get_covariate_option(name)}=VALUE" for name in missing_names)
        raise InputError(
            f"This model requires the covariates {format_truncated_list(missing_names)}. Pass each "
            f"as an option, as in ?{example}. An empty value is treated as missing.",
            code="missing_covariates",
        )
