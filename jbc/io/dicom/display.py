"""Convert a DICOM frame to display intensities with the pipeline of DICOM PS3.3, section C.11."""

import io
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from jbc.io.dicom.header import Header, read_cached_header, read_header, validate_image_header
from jbc.io.frames import Raster, UnreadableImageError, Window, map_to_uint8

if TYPE_CHECKING:
    from pydicom import Dataset

IntensityTransform = Callable[[np.ndarray], np.ndarray]
# A frame without a window is contrast-stretched if it uses at most this fraction of its range.
_LOW_CONTRAST_FRACTION = 1 / 3
# The minimum rescale slope at which rescaled values are rounded. With a smaller slope, rounding
# would merge too many gray levels.
_MIN_ROUNDED_SLOPE = 1 / 4
_UNSUPPORTED_PHOTOMETRICS = (
    "ARGB",
    "CMYK",
    "HSV",
    "XYB",
    "YBR_ICT",
    "YBR_PARTIAL_420",
    "YBR_PARTIAL_422",
    "YBR_RCT",
)
_PIXEL_KEYWORDS = {0x08: "FloatPixelData", 0x09: "DoubleFloatPixelData", 0x10: "PixelData"}


class _LookupTable(NamedTuple):
    """A modality or VOI lookup table (LUT)."""

    entries: np.ndarray
    first_input: int
    """The input value that maps to the first entry."""

    @property
    def white_level(self) -> int:
        """The maximum output value at the bit depth that the table's entries actually use.

        The bit depth in LUTDescriptor is often too high.
        """
        return 2 ** max(8, int(self.entries.max()).bit_length()) - 1

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return the entry for each of `values`, clamping inputs outside the table."""
        indices = np.rint(values - self.first_input).clip(0, len(self.entries) - 1)
        return self.entries[indices.astype(np.intp)]


class _ModalityTransform(NamedTuple):
    """The mapping from stored values to modality units: a LUT, or else a linear rescale."""

    slope: float
    intercept: float
    table: _LookupTable | None

    @property
    def steps(self) -> tuple[str, ...]:
        """The description of this transform for `Raster.steps`, or () for the identity."""
        if self.table:
            return ("modality LUT",)
        return () if (self.slope, self.intercept) == (1, 0) else ("rescale",)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Convert stored `values` to modality units."""
        if self.table:
            return self.table.apply(values)
        return values * self.slope + self.intercept


def read_frame(
    stream: BinaryIO, number: int, as_stored: bool = False, window: Window | None = None
) -> Raster:
    """Return one frame of the DICOM `stream` as a raster, without loading the other frames.

    Args:
        number: The 1-based frame number. 0 requires a single-frame file.
        as_stored: Whether to keep padding values, and skip the contrast stretch.
        window: An intensity range in modality units, which replaces the frame's VOI transform.
    """
    header = read_cached_header(stream) if number else read_header(stream)
    tags, index = header.tags, max(number - 1, 0)
    frame_count = validate_image_header(tags)
    if frame_count > 1 and not number:
        raise UnreadableImageError(
            f"the file has {frame_count} frames, but a single image is required",
            code="multiple_frames",
        )
    values, photometric = _read_stored_values(stream, header, index)
    if photometric == "PALETTE COLOR":
        return Raster(_get_palette(tags)[values], steps=("DICOM palette",))
    if photometric == "RGB":
        return Raster(values, 2**tags.BitsStored - 1, steps=("DICOM colour",))
    if photometric not in ("MONOCHROME1", "MONOCHROME2"):
        # Only a standard term is quoted, because a malformed value may be arbitrary header text.
        actual = photometric if photometric in _UNSUPPORTED_PHOTOMETRICS else "a non-standard value"
        raise UnreadableImageError(
            "the DICOM PhotometricInterpretation must be monochrome, RGB, full-range YBR or "
            f"PALETTE COLOR, but got {actual}; export the image as grayscale or RGB",
            code="unsupported_pixel_format",
        )
    # A MONOCHROME1 mammogram also declares INVERSE, and the two tags denote a single inversion.
    is_inverted = photometric == "MONOCHROME1" or tags.get("PresentationLUTShape") == "INVERSE"
    if as_stored:
        return _convert_grayscale(Raster(values, is_inverted=is_inverted), tags, index, window)
    padding = _find_padding(values, tags)
    if padding is not None:
        values = np.where(padding, values[~padding].min(), values)
    stored = Raster(values, is_inverted=is_inverted, stretch_fraction=_get_stretch_fraction(tags))
    raster = _convert_grayscale(stored, tags, index, window)
    if padding is None:
        return raster
    return raster._replace(padding=padding, steps=(*raster.steps, "padding excluded"))


def read_modality_values(stream: BinaryIO, header: Header, index: int) -> np.ndarray:
    """Return the 0-based frame `index` in modality units, with NaN for padding pixels."""
    values, _ = _read_stored_values(stream, header, index)
    modality_values = _get_modality_transform(header.tags, index).apply(values.astype(np.float32))
    padding = _find_padding(values, header.tags)
    return modality_values if padding is None else np.where(padding, np.nan, modality_values)


def get_functional_group(tags: "Dataset", index: int, keyword: str) -> "Dataset":
    """Return the functional group `keyword` that applies to the 0-based frame `index`.

    An enhanced multi-frame image stores a group per frame, or once for all frames. For any other
    image the result is `tags`, which contains the same attributes at the top level.
    """
    per_frame_groups = (tags.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1]
    shared_groups = tags.get("SharedFunctionalGroupsSequence") or []
    for groups in (*per_frame_groups, *shared_groups):
        if items := groups.get(keyword):
            return items[0]
    return tags


def get_first_number(tags: "Dataset", keyword: str) -> float | None:
    """Return the first value of the attribute `keyword`, or None if missing or not finite."""
    value: Any = tags.get(keyword)
    if isinstance(value, Sequence) and not isinstance(value, str):
        value = value[0] if value else None
    if value in (None, "") or not np.isfinite(float(value)):
        return None
    return float(value)


def get_declared_window(tags: "Dataset") -> tuple[float, float] | None:
    """Return the centre and width of the default window in `tags`, or None if absent or invalid."""
    center, width = get_first_number(tags, "WindowCenter"), get_first_number(tags, "WindowWidth")
    if center is None or width is None or width <= 0:
        return None
    return center, width


def _get_bits_stored(tags: "Dataset") -> int:
    return tags.get("BitsStored") or tags.BitsAllocated


def _get_stretch_fraction(tags: "Dataset") -> float:
    """Return the contrast-stretch threshold (`Raster.stretch_fraction`) of an unwindowed frame."""
    if _get_bits_stored(tags) <= 8:  # These are already display values.
        return 0
    if tags.get("Modality") == "MR":  # MR intensities have arbitrary units.
        return 1
    return _LOW_CONTRAST_FRACTION


def _find_padding(values: np.ndarray, tags: "Dataset") -> np.ndarray | None:
    """Return the mask of stored `values` in the padding range (PS3.3, C.7.5.1.1.2).

    The result is None if no pixel or every pixel is padding.
    """
    prefix = {"float32": "Float", "float64": "DoubleFloat"}.get(values.dtype.name, "")
    padding_value = get_first_number(tags, f"{prefix}PixelPaddingValue")
    if padding_value is None:
        return None
    range_limit = get_first_number(tags, f"{prefix}PixelPaddingRangeLimit")
    limits = np.array([padding_value, padding_value if range_limit is None else range_limit])
    if not prefix:  # Writers confuse the signed and unsigned value representations.
        limits = limits.astype(int).astype("i2" if tags.get("PixelRepresentation") else "u2")
    padding = (values >= limits.min()) & (values <= limits.max())
    return padding if padding.any() and not padding.all() else None


def _read_stored_values(stream: BinaryIO, header: Header, index: int) -> tuple[np.ndarray, str]:
    """Return the stored pixel values and the photometric interpretation of frame `index`."""
    from pydicom.pixels import as_pixel_options

    from jbc.io.dicom.codecs import get_decoder

    decoder = get_decoder(header.syntax)
    stream = io.BytesIO(header.inflated) if header.inflated else stream
    stream.seek(header.pixel_data_offset)
    is_implicit_vr, is_little_endian = header.tags.original_encoding
    element_header = stream.read(8 if is_implicit_vr else 12)
    if len(element_header) < 8:
        raise UnreadableImageError(
            "the DICOM file is truncated before the PixelData element, which is expected at byte "
            f"{header.pixel_data_offset:,}",
            code="corrupt_image",
        )
    (element_number,) = struct.unpack_from("<H" if is_little_endian else ">H", element_header, 2)
    options = as_pixel_options(
        header.tags,
        pixel_keyword=_PIXEL_KEYWORDS[element_number],
        pixel_vr=element_header[4:6].decode("latin-1"),
    )
    try:
        values, properties = decoder.as_array(stream, index=index, **options)
    except (RuntimeError, ValueError, struct.error):
        raise UnreadableImageError(
            f"the DICOM pixel data ({header.syntax.name}) is damaged or truncated in frame "
            f"{index + 1}",
            code="corrupt_image",
        ) from None
    if values.dtype.kind == "f":
        values = np.nan_to_num(values)
    return values, str(properties["photometric_interpretation"])


def _get_palette(tags: "Dataset") -> np.ndarray:
    """Return the colour of each stored value as uint8 [value count, 3]."""
    from pydicom.pixels import apply_color_lut

    colours = apply_color_lut(np.arange(2 ** min(tags.BitsAllocated, 16)), tags)[:, :3]
    # Many 16-bit palettes hold 8-bit colours, in either the high or the low byte.
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def _get_modality_transform(tags: "Dataset", index: int) -> _ModalityTransform:
    group = get_functional_group(tags, index, "PixelValueTransformationSequence")
    return _ModalityTransform(
        slope=get_first_number(group, "RescaleSlope") or 1,
        intercept=get_first_number(group, "RescaleIntercept") or 0,
        table=_get_lookup_table(group, "ModalityLUTSequence"),
    )


def _convert_grayscale(
    stored: Raster, tags: "Dataset", index: int, volume_window: Window | None
) -> Raster:
    """Return the raster `stored` after the modality and VOI transforms of frame `index`."""
    modality = _get_modality_transform(tags, index)
    voi = _get_voi_transform(tags, index, volume_window)
    if voi is None:
        return _convert_without_window(stored, tags, modality)
    apply_voi, voi_step = voi
    pixels = map_to_uint8(stored.values, lambda chunk: apply_voi(modality.apply(chunk)))
    steps = ("DICOM", *modality.steps, voi_step)
    return Raster(pixels, is_inverted=stored.is_inverted, steps=steps)


def _convert_without_window(
    stored: Raster, tags: "Dataset", modality: _ModalityTransform
) -> Raster:
    """Return the raster `stored`, adjusted for `modality`, for a frame with no VOI transform.

    The caller converts the result to 8 bits with `scale_to_uint8`.
    """
    values = stored.values
    raster = stored._replace(steps=("DICOM", *modality.steps, "no window"))
    if modality.table:
        values = modality.apply(values.astype(np.float32)).astype(np.uint16)
        return raster._replace(values=values, white_level=modality.table.white_level)

    # If the range of the stored values is known, only the sign of the rescale has an effect.
    unscaled = raster._replace(is_inverted=stored.is_inverted != (modality.slope < 0))
    bits = _get_bits_stored(tags)
    if bits < 16 and not tags.get("PixelRepresentation"):
        return unscaled._replace(white_level=2**bits - 1)
    if values.dtype.kind == "f":
        if stored.stretch_fraction and not 0 <= values.min() <= values.max() <= 1:
            white_level = float(np.ptp(values)) or 1
            return unscaled._replace(values=values - values.min(), white_level=white_level)
    elif modality.steps and abs(modality.slope) >= _MIN_ROUNDED_SLOPE:
        values = values * np.float32(modality.slope) + np.float32(modality.intercept)
        return raster._replace(values=np.rint(values).astype(np.int32))
    return unscaled


def _get_voi_transform(
    tags: "Dataset", index: int, volume_window: Window | None
) -> tuple[IntensityTransform, str] | None:
    """Return the value-of-interest (VOI) transform to [0, 1] with a description, or None.

    The order of precedence is `volume_window`, the VOI LUT of frame `index`, and the frame's
    declared window.
    """
    if volume_window:
        low, high = volume_window
        return (lambda values: (values - low) / abs(high - low)), "volume window"
    group = get_functional_group(tags, index, "FrameVOILUTSequence")
    if table := _get_lookup_table(group, "VOILUTSequence"):
        white_level = table.white_level
        return (lambda values: table.apply(values) / white_level), "VOI LUT"
    if window := get_declared_window(group):
        return _make_window_transform(*window, group.get("VOILUTFunction")), "window"
    return None


def _make_window_transform(center: float, width: float, function: object) -> IntensityTransform:
    """Return the window transform for the VOILUTFunction `function`, which defaults to LINEAR."""
    if function == "SIGMOID":
        return lambda values: (1 + np.tanh(2 * (values - center) / width)) / 2
    if function == "LINEAR_EXACT" or width <= 1:
        return lambda values: (values - center) / width + 0.5
    return lambda values: (values - center + 0.5) / (width - 1) + 0.5


def _get_lookup_table(tags: "Dataset", keyword: str) -> _LookupTable | None:
    """Return the first LUT in the sequence `keyword`, or None if there is none.

    pydicom's LUT functions are not used, because of their integer overflow on 8-bit tables.
    """
    item = (tags.get(keyword) or [None])[0]
    if item is None or not item.get("LUTDescriptor") or not item.get("LUTData"):
        return None
    entry_count, first_input, _ = item.LUTDescriptor
    entry_count = entry_count % 2**16 or 2**16
    entries = item.LUTData
    if isinstance(entries, bytes):
        byte_order = ">" if item.original_encoding[1] is False else "<"
        dtype = "u1" if len(entries) < 2 * entry_count else f"{byte_order}u2"
        entries = np.frombuffer(entries, dtype)
    return _LookupTable(np.array(entries[:entry_count], np.float64), first_input)
