"""References to lesions, which are square crops of a source image, and the names of cases."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import pandas as pd

from jbc.errors import InputError
from jbc.io.frames import Frame, ImageSource, make_image_source, to_frame

Origin = Literal["top-left", "bottom-left"]
POSITION_COLUMNS = ("x", "y", "radius")
_MIN_CROP_RADIUS_PX = 16
# A crop may have been upsampled, so an image of up to this size is always accepted as a crop.
_MIN_UNCROPPED_SIZE_PX = 512


@dataclass(frozen=True, eq=False)
class Lesion:
    """A circular region of `source_image`, in pixels.

    `x` is the column, counted from the left. `y` is the row, counted from the top or bottom edge,
    as `origin` specifies.
    """

    source_image: ImageSource
    x: float
    y: float
    radius: float
    origin: Origin = "top-left"

    def __post_init__(self) -> None:
        if self.origin not in get_args(Origin):
            raise InputError(
                f"origin must be top-left or bottom-left, but is '{self.origin}'.",
                code="invalid_lesion_origin",
            )
        is_finite = all(math.isfinite(value) for value in (self.x, self.y, self.radius))
        if not (is_finite and self.radius > 0):
            raise InputError(
                "A lesion requires finite coordinates and a positive radius, but x,y,radius is "
                f"{self.position_text}.",
                code="invalid_lesion_position",
            )

    @property
    def position_text(self) -> str:
        """The position in the syntax of `--lesion X,Y,RADIUS`."""
        return f"{self.x:g},{self.y:g},{self.radius:g}"

    def compute_crop_box(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Return the bounding square (left, top, right, bottom) of the lesion.

        The square is shifted, and if necessary shrunk, to fit a source image of `width` × `height`.
        """
        column, row = round(self.x), round(self.y)
        if not (0 <= column < width and 0 <= row < height):
            file = to_frame(self.source_image).file
            image_name = file if isinstance(file, Path) else "its image"
            raise InputError(
                f"The lesion at {self.position_text} lies outside {image_name}, which is "
                f"{width}×{height} pixels. Specify x,y,radius in the pixel coordinates of that "
                "image.",
                code="lesion_outside_image",
            )
        if self.origin == "bottom-left":
            row = height - 1 - row
        size_px = min(2 * max(round(self.radius), _MIN_CROP_RADIUS_PX), width, height)
        left = min(max(column - size_px // 2, 0), width - size_px)
        top = min(max(row - size_px // 2, 0), height - size_px)
        return left, top, left + size_px, top + size_px


ImageRef = ImageSource | Lesion
"""Any reference to one image: a path, encoded bytes, an array, a frame or a lesion."""


def build_image_refs(root: Path, cases: pd.DataFrame, origin: Origin) -> list[ImageRef]:
    """Return an image reference for each row of `cases`, whose paths are relative to `root`.

    The reference is a `Lesion`, with coordinates counted from `origin`, if the row has values in
    the columns x, y and radius. Otherwise the reference is a path or a `Frame`.
    """
    option_columns = ["frame", "bits", "as_stored", "mpp"]
    decoding_options = cases.reindex(columns=option_columns, fill_value=0).to_numpy(float).tolist()
    positions = cases.reindex(columns=list(POSITION_COLUMNS)).to_numpy(float).tolist()
    paths = cases.get("file", cases["path"])
    windows = cases.get("window", [None] * len(cases))
    image_refs: list[ImageRef] = []
    for path, (frame_number, bits, as_stored, mpp), window, (x, y, radius) in zip(
        paths, decoding_options, windows, positions, strict=True
    ):
        source = make_image_source(root / path, frame_number, bits, as_stored, mpp, window)
        image_refs.append(source if math.isnan(x) else Lesion(source, x, y, radius, origin))
    return image_refs


def compute_max_crop_size(cases: pd.DataFrame) -> int:
    """Return the side length in pixels of the largest crop, or 0 unless all `cases` are lesions."""
    if "radius" not in cases or cases["radius"].isna().any():
        return 0
    return 2 * max(round(cases["radius"].max()), _MIN_CROP_RADIUS_PX)


def require_crop(source: ImageRef, size: tuple[int, int], max_crop_size: int) -> None:
    """Raise `InputError` if `source`, of `size` (width, height), is too large to be a lesion crop.

    `max_crop_size` is the side length of the largest training crop. The score of a whole image
    that is downsampled to the size of a crop would be meaningless.
    """
    if max(size) > max(2 * max_crop_size, _MIN_UNCROPPED_SIZE_PX):
        file = get_frame(source).file
        image_name = file if isinstance(file, Path) else "the image"
        raise InputError(
            f"This model was trained on lesion crops of up to {max_crop_size} pixels, but "
            f"{image_name} is {size[0]}×{size[1]}. Specify the lesion's position with "
            "--lesion X,Y,RADIUS, or in the manifest columns x,y,radius.",
            code="lesion_position_required",
        )


def get_frame(source: ImageRef) -> Frame:
    """Return the `Frame` of `source`. For a lesion, return the frame of the whole source image."""
    return to_frame(source.source_image if isinstance(source, Lesion) else source)


def format_case_name(name: str, source: ImageRef) -> str:
    """Return the file name `name`, followed by the frame number and lesion position of `source`.

    Examples are `a.dcm#2` and `mdb005.png@477,133,30`.
    """
    frame_number = get_frame(source).number
    if frame_number:
        name += f"#{frame_number}"
    if isinstance(source, Lesion):
        name += f"@{source.position_text}"
    return name


def format_case_names(cases: pd.DataFrame) -> list[str]:
    """Return the name of each row of `cases`, with any frame number and lesion position."""
    image_refs = build_image_refs(Path(), cases, "top-left")
    return [
        format_case_name(path, source)
        for path, source in zip(cases["path"], image_refs, strict=True)
    ]
