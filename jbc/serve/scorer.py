"""Apply a run's model to an uploaded file, through the same reader and scorer as `jbc predict`."""

import hashlib
import io
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np

from jbc.attribution.heatmaps import supports_heatmaps
from jbc.data.bags import BAG
from jbc.data.clinical.training import get_covariates
from jbc.data.dataset import Dataset
from jbc.encoders.feature_set import FeatureSet
from jbc.errors import InputError
from jbc.io.images import decode_image, nifti
from jbc.io.lesions import Origin, get_frame
from jbc.model.model import Model
from jbc.model.scores import Scores
from jbc.runs.model_store import load
from jbc.serve.explanations import explain_image, explain_tiles, explain_volume
from jbc.serve.record import read_record
from jbc.serve.request_options import RequestOptions
from jbc.serve.schema import Record, Result

MAX_FRAMES = 128
_HEATMAP_SIZE_PX = 1024
# One response contains the heatmaps of all frames, so those of a multi-frame file are smaller.
_MULTI_FRAME_HEATMAP_SIZE_PX = 256
# The input of `Scorer.warm_up`: the shape of a BreaKHis image, and a lesion at its centre.
_WARM_UP_SHAPE = (460, 700, 3)
_WARM_UP_LESION = {"x": 350, "y": 230, "radius": 100}


def hash_model(run: str | Path) -> str:
    """Return the SHA-256 of the `sha256sum` listing of the non-hidden files in `run`/model."""
    directory = Path(run).expanduser() / "model"
    paths = [path for path in directory.rglob("[!.]*") if path.is_file()]
    listing_hash = hashlib.sha256()
    for name in sorted(path.relative_to(directory).as_posix() for path in paths):
        with (directory / name).open("rb") as file:
            file_hash = hashlib.file_digest(file, "sha256").hexdigest()
        listing_hash.update(f"{file_hash}  ./{name}\n".encode())
    return listing_hash.hexdigest()


@dataclass(frozen=True)
class Scorer:
    """An image model, with the model's hash and training record, that scores uploads in memory.

    No upload or feature is written to disk.
    """

    model: Model
    model_hash: str
    record: Record | None = None

    @classmethod
    def from_run(
        cls, run: str | Path, prevalence: float | None = None, mpp: float | None = None
    ) -> Self:
        """Load the image model in the directory `run`. See `jbc.load` for the other arguments."""
        model = load(run, prevalence=prevalence, mpp=mpp)
        if model.input_spec.feature_columns is not None:
            raise InputError(
                f"{run} was trained on a table, but jbc serve accepts only images. "
                "Use jbc predict to score a CSV file.",
                code="table_model_unsupported",
            )
        if supports_heatmaps(model):
            model = model.grid_model
        return cls(model, hash_model(run), read_record(run))

    @property
    def needs_lesion(self) -> bool:
        """Whether the model was trained on lesions, so a request needs a position or a crop."""
        return self.model.lesion_origin is not None

    @property
    def origin(self) -> Origin:
        """The default origin of lesion coordinates."""
        return self.model.lesion_origin or "top-left"

    @property
    def has_heatmaps(self) -> bool:
        """Whether a result can include a heatmap, of either image regions or tiles."""
        return self._is_tiled or supports_heatmaps(self.model)

    @property
    def _is_tiled(self) -> bool:
        return self.model.config.tiles.on

    def load_cases(self, content: bytes | np.ndarray, options: RequestOptions) -> Dataset:
        """Return a `Dataset` of the cases in the uploaded `content`.

        A case is a frame, a volume, or the lesion that `options` specifies.
        """
        lesion = options.get_lesion()
        if self.needs_lesion and lesion is None and not options.cropped:
            raise InputError(
                "This model scores lesions. Pass x, y and radius in pixels, with the origin at the "
                f"{self.origin} corner, or cropped=true if the image is already a lesion crop.",
                code="lesion_position_required",
            )
        spec = replace(
            self.model.input_spec,
            origin=options.origin or self.model.lesion_origin,
            lesion=lesion,
            clinical_values=options.columns,
            # An upload has no directory or manifest, so only a volume's slices form a bag.
            default_bag_column="none",
        )
        dataset = self.model.load_source(content, spec)
        if len(dataset.cases) > MAX_FRAMES:
            raise InputError(
                f"The file has {len(dataset.cases):,} frames, but the limit is {MAX_FRAMES}. "
                "Split the file, or use jbc predict.",
                code="too_many_frames",
            )
        if len(dataset.cases) > 1 and _is_nifti(content):
            # Each case is decoded in a new thread. A reference in this thread's cache prevents
            # the whole volume from being decompressed again for every slice.
            decode_image(dataset.image_refs[0])
        return dataset

    def score_case(self, dataset: Dataset, index: int, include_heatmap: bool = True) -> Result:
        """Decode and score case `index` of a `dataset` from `load_cases`. Return the `Result`."""
        case = dataset.take(np.array([index]))
        chunks: list[FeatureSet] = []
        scores, _ = self.model.score_dataset(
            case, on_scored=lambda _, features, __: chunks.append(features)
        )
        (features,) = chunks
        fields = self._build_score_fields(case, scores)
        if (case.instances[BAG] != "").any():
            explanation = explain_volume(self.model, features, len(case.instances))
            return Result.model_validate(fields | explanation | {"frame": 1})

        (image_ref,) = case.unbagged.image_refs
        size_px = _HEATMAP_SIZE_PX if len(dataset.cases) == 1 else _MULTI_FRAME_HEATMAP_SIZE_PX
        if self._is_tiled:
            fields |= explain_tiles(
                self.model, image_ref, features, size_px if include_heatmap else None
            )
        elif include_heatmap and self.has_heatmaps:
            fields |= explain_image(self.model, image_ref, features, scores, size_px)
        return Result.model_validate(fields | {"frame": get_frame(image_ref).number or 1})

    def warm_up(self) -> None:
        """Score a random image, so that the first request does not wait for compilation."""
        image = np.random.default_rng(0).integers(256, size=_WARM_UP_SHAPE, dtype=np.uint8)
        values: dict[str, Any] = {"columns": dict.fromkeys(self.model.clinical_names, "")}
        if self.needs_lesion:
            values |= _WARM_UP_LESION
        self.score_case(self.load_cases(image, RequestOptions.model_validate(values)), 0)

    def _build_score_fields(self, case: Dataset, scores: Scores) -> dict[str, Any]:
        """Convert the `scores` of a single `case` to the corresponding fields of `Result`."""
        classes, covariate_names = self.model.classes, self.model.clinical_names
        (fields,) = scores.to_case_table(classes).to_dict("records")
        # The table has `top_tiles` as text. `explain_tiles` provides the structured field instead.
        fields.pop("top_tiles", None)
        if covariate_names:
            (values,) = self.model.encode_clinical_values(get_covariates(case, covariate_names))
            fields["missing_columns"] = list(compress(covariate_names, np.isnan(values)))
        if len(classes) > 2:
            fields["class_scores"] = {name: fields[f"score_{name}"] for name in classes}
        return fields


def _is_nifti(content: bytes | np.ndarray) -> bool:
    return isinstance(content, bytes) and nifti.is_nifti(io.BytesIO(content))
