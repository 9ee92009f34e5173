"""The response types, whose names and descriptions are published in the OpenAPI schema."""

from typing import Literal

from pydantic import BaseModel, Field

from jbc.io.lesions import Origin

_MODEL_HASH = Field(description="The SHA-256 of the files in the run's `model/` directory.")
_THRESHOLD = Field(
    None,
    description="The lowest score at which the positive class is predicted, if the model has a "
    "decision threshold.",
)


class ClinicalColumn(BaseModel):
    """A clinical covariate that the model requires."""

    name: str = Field(description="The column's name in the training data.")
    option: str = Field(
        description="The `/predict` parameter that sets this covariate. An empty value is allowed."
    )
    categories: tuple[str, ...] = Field(
        description="The categories in the training data. Empty for a numeric covariate."
    )
    unit: str = Field(
        description="The unit of the training data's values, or empty if unspecified."
    )


class TopTile(BaseModel):
    """One of the tiles with the highest log-odds."""

    box: list[int] = Field(
        description="The tile's left, top, right and bottom edges, in full-resolution pixels."
    )
    log_odds: float = Field(description="The image's log-odds as computed from this tile alone.")


class Result(BaseModel):
    """The prediction for one case. The field names match the columns of `jbc predict`."""

    frame: int = Field(description="The one-based number of the frame or page in the file.")
    predicted: str = Field(
        description="The predicted class. Empty for an out-of-distribution image."
    )
    score: float = Field(description="The calibrated probability of the positive class.")
    log_odds: float = Field(description="The score as log-odds. Use this field to rank cases.")
    confidence: float = Field(
        description="The score's distance from the decision threshold, scaled from 0 to 1."
    )
    refer: bool = Field(description="Whether the case is referred for manual review.")
    unfamiliar: bool = Field(
        description="Whether the image is out-of-distribution, and so has no predicted class."
    )
    threshold: float | None = _THRESHOLD
    class_scores: dict[str, float] | None = Field(
        None, description="The probability of each class, if there are more than two."
    )
    score_benign_finding: float | None = Field(
        None, description="The probability of a benign finding, for a model with two labels."
    )
    rule_residual: float | None = Field(
        None,
        description="The gate's weight for the residual branch, from 0 to 1. The weight is high "
        "for images that resemble the training site.",
    )
    rule_robust: float | None = Field(
        None, description="The gate's weight for the robust branch, which is 1 - `rule_residual`."
    )
    log_odds_residual: float | None = Field(
        None, description="The log-odds of the residual branch."
    )
    log_odds_robust: float | None = Field(None, description="The log-odds of the robust branch.")
    log_odds_images: float | None = Field(
        None, description="The log-odds from the image, without the clinical covariates."
    )
    log_odds_columns: float | None = Field(
        None, description="The log-odds from the clinical covariates, without the image."
    )
    missing_columns: list[str] | None = Field(
        None, description="The covariates that were empty, or had a category not seen in training."
    )
    mpp: float | None = Field(None, description="The microns per pixel that were used for a slide.")
    mpp_estimated: bool | None = Field(
        None, description="Whether `mpp` was estimated from the nuclei, because none was declared."
    )
    slices: int | None = Field(
        None, description="The number of slices in a volume, which is scored as one case."
    )
    top_slices: list[int] | None = Field(
        None, description="The one-based numbers of the slices with the highest log-odds."
    )
    tiles: int | None = Field(None, description="The number of tiles that a tiling model scored.")
    damaged_tiles: int | None = Field(
        None, description="The number of additional tiles that could not be decoded."
    )
    top_tiles: list[TopTile] | None = Field(
        None, description="The tiles with the highest log-odds, in descending order."
    )
    top_tiles_picture: str | None = Field(
        None, description="A PNG montage of `top_tiles` as a data URL. Included with `heat_map`."
    )
    heat_map: str | None = Field(
        None,
        description="A PNG heatmap as a data URL. The colours encode each region's attribution to "
        "the predicted class or to the most probable other class. Absent if the request has "
        "`heat_map=false`, or the model does not support heatmaps.",
    )
    heat_colours: dict[str, str] | None = Field(
        None, description="The colour, as `#rrggbb`, of each of the heatmap's two classes."
    )


class Prediction(BaseModel):
    """The response of `POST /predict`."""

    model_hash: str = _MODEL_HASH
    content_hash: str = Field(description="The SHA-256 of the uploaded file.")
    positive_class: str = Field(description="The class to which `score` and `log_odds` refer.")
    results: list[Result] = Field(description="One result per frame. Most files have one frame.")


class Estimate(BaseModel):
    """A performance metric with its 95% confidence interval."""

    value: float = Field(description="The point estimate on the test patients.")
    low: float = Field(description="The lower bound of the confidence interval.")
    high: float = Field(description="The upper bound of the confidence interval.")


class Record(BaseModel):
    """A summary of the model's training and validation."""

    model: str | None = Field(description="A description of the model, or null if not recorded.")
    training: str = Field(description="A description of the training data.")
    test: str = Field(description="A description of the test data.")
    figures: dict[str, Estimate] = Field(
        description="The test metrics by name. A metric is omitted if the confidence interval "
        "covers most of the metric's range."
    )
    warnings: list[str] = Field(description="Possible sources of optimistic bias in the metrics.")


class Description(BaseModel):
    """The response of `GET /model`."""

    model_hash: str = _MODEL_HASH
    classes: tuple[str, ...] = Field(description="The class names, with the positive class last.")
    rule: str = Field(description="The meaning of the score, and the rule that predicts a class.")
    threshold: float | None = _THRESHOLD
    record: Record | None = Field(
        description="The training record, or null if the run directory has no readable results."
    )
    columns: list[ClinicalColumn] = Field([], description="The required clinical covariates.")
    heat_maps: bool = Field(description="Whether the results can include heatmaps.")
    needs_lesion: bool = Field(
        description="Whether a request requires either `x`, `y` and `radius`, or `cropped`."
    )
    origin: Origin = Field(description="The default origin of `x` and `y`.")
    max_bytes: int = Field(description="The maximum size of a request body in bytes.")
    max_frames: int = Field(description="The maximum number of frames in one file.")


class Health(BaseModel):
    """The response of `GET /health`."""

    status: Literal["ok"] = Field(description="The server's status, which is always `ok`.")
    model_hash: str = _MODEL_HASH


class Problem(BaseModel):
    """An error response."""

    detail: str = Field(description="The cause of the error, and how to correct the request.")
