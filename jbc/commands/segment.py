"""`jbc segment`: write a predicted mask and an overlay for each image, and compute Dice scores."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from pydantic import ValidationError

from jbc.commands.segmentation_methods import SegmentationMethod
from jbc.data.csv.parsing import write_csv
from jbc.data.dataset import DataOptions
from jbc.data.ground_truth_masks import read_mask
from jbc.data.load import load_dataset
from jbc.data.mask_values import require_known_foreground
from jbc.data.sources.spec import InputSpec, list_source_paths
from jbc.errors import InputError, format_truncated_list
from jbc.io.frames import LARGE_IMAGE_PIXELS, Frame
from jbc.io.images import open_image
from jbc.io.images.scale import read_declared_mpp
from jbc.io.lesions import get_frame
from jbc.io.mask_syntax import MaskValue
from jbc.report.output_images import build_output_names, require_unused_paths, save_png
from jbc.report.overlay import draw_mask_contours
from jbc.runtime.progress import track_progress
from jbc.runtime.threads import map_in_threads, raise_if_cancelled
from jbc.segmentation.baselines.ground_truth import find_ground_truth_masks, locate_masks
from jbc.segmentation.dice import compute_dice

log = logging.getLogger(__name__)
_OVERLAY_DIRECTORY = "overlays"
_DICE_FILE = "dice.csv"
_NO_DEFAULT_METHOD = "no_default_method"
"""The error code for a greyscale image when neither a method nor a run is specified."""


class _Task(NamedTuple):
    """One image frame to segment, with its output file name and ground-truth mask paths."""

    path: Path
    frame: Frame
    output_name: str
    ground_truth_paths: Sequence[Path] | None


class _ResultRow(NamedTuple):
    """One row of the table that `segment` returns."""

    path: str
    mask: str
    method: str
    area_fraction: float
    dice: float


def segment(
    paths: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    method: str | None = None,
    run: str | Path | None = None,
    truth: str | Path | None = None,
    mask: str | Path | None = None,
    mask_values: MaskValue | Sequence[MaskValue] | None = None,
    path: str | None = None,
    mpp: float | None = None,
    window: int = 64,
    stride: int = 16,
    on_unreadable: Callable[[InputError], None] | None = None,
) -> pd.DataFrame:
    """Segment each image, and write its predicted mask and a contour overlay.

    Args:
        paths: Image files, directories or manifests.
        out: The output directory. No file in it is overwritten.
        method: With `run`, "learnt" or "window"; the default is "learnt" if the run was trained on
            masks. Without `run`, "nuclei" (the default for colour images), "saliency", "spectral"
            or "bright".
        run: A run that was trained on masks, or one whose classifier scores sliding windows.
        truth: A directory of ground-truth masks. By default they are found in a manifest's mask
            column, or in NAME_mask files beside the images.
        mask: As `data.mask`: a manifest's column or a template that locates the ground-truth masks.
        mask_values: As `data.mask_values`: the foreground values of the ground-truth masks.
        path: As `data.path`: a manifest's column or a template that locates the images.
        mpp: The microns per pixel of images that declare no scale, for a run's pixel network.
        window: The side of the sliding window in pixels.
        stride: The step of the sliding window in pixels.
        on_unreadable: Called with the error of each unusable image or ground-truth mask, whose
            image is then skipped. Without it, the first error is raised.

    Returns:
        One row per image, with the columns path, mask, method, area_fraction and dice. If there
        are ground-truth masks, it is also saved as `dice.csv`.

    Example:
        >>> import jbc
        >>> from PIL import Image, ImageOps
        >>> ImageOps.invert(Image.radial_gradient("L")).save("scan.png")
        >>> table = jbc.segment("scan.png", "masks", method="bright")
        >>> table[["path", "mask", "method"]].to_numpy().tolist()
        [['scan.png', 'masks/scan.png', 'bright']]
    """
    directory = Path(out).expanduser()
    if truth is not None and mask:
        raise InputError(
            f"--truth {truth} and --mask {mask} both locate the ground-truth masks. Pass either "
            "--truth or --mask.",
            code="conflicting_mask_options",
        )
    options = _parse_options(
        task="masks", mask=mask and str(mask), mask_values=mask_values, path=path, mpp=mpp
    )
    segmenter = SegmentationMethod(method, run, window, stride)
    tasks = _list_tasks(paths, truth, options, segmenter.data_options)
    has_ground_truth = any(task.ground_truth_paths is not None for task in tasks)
    _require_unused_outputs(directory, tasks, has_ground_truth)

    writer = _MaskWriter(segmenter, options, directory)
    # With `run`, segment serially, because the model's inference already uses every core.
    outcomes = map(writer.write, tasks) if run else _write_in_threads(writer, tasks)
    table = _collect_rows(track_progress(outcomes, "Segmenting", len(tasks)), on_unreadable)
    counts = ", ".join(f"{count} by {name}" for name, count in Counter(table["method"]).items())
    log.info("Masks written to %s: %s.", directory, counts)
    if has_ground_truth:
        with (directory / _DICE_FILE).open("x", encoding="utf-8") as file:
            write_csv(table, file)
        _log_dice(table["dice"], tasks)
    return table


class _MaskWriter:
    """Segments image frames, and writes the masks and overlays. The methods are thread-safe."""

    def __init__(
        self, segmenter: SegmentationMethod, options: DataOptions, directory: Path
    ) -> None:
        self._segmenter, self._options, self._directory = segmenter, options, directory
        self._large_image_lock = threading.Lock()

    def write(self, task: _Task) -> _ResultRow | InputError:
        """Segment `task`, and return the result row, or the error for an unusable image or mask."""
        try:
            pixels, ground_truth = self._read_inputs(task)
        except InputError as error:
            return error
        mask_path = self._directory / task.output_name
        # Large images are segmented one at a time, which bounds the memory use.
        is_large = pixels[..., 0].size > LARGE_IMAGE_PIXELS
        with self._large_image_lock if is_large else nullcontext():
            raise_if_cancelled()
            mpp = read_declared_mpp(task.frame) or self._options.mpp
            predicted, method = self._segmenter(pixels, mpp)
            save_png(Image.fromarray(predicted * np.uint8(255)), mask_path)
            overlay = Image.fromarray(draw_mask_contours(pixels, predicted))
            save_png(overlay, self._directory / _OVERLAY_DIRECTORY / task.output_name)
        dice = np.nan if ground_truth is None else compute_dice(predicted, ground_truth)
        return _ResultRow(str(task.path), str(mask_path), method, predicted.mean(), dice)

    def _read_inputs(self, task: _Task) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the pixels [H, W, 3] of `task`, and the ground-truth mask or None."""
        self._segmenter.require_scale(task.frame)
        pixels, ground_truth = np.asarray(open_image(task.frame)), None
        if task.ground_truth_paths is not None:
            ground_truth = read_mask(task.ground_truth_paths, task.frame, self._options.mask_values)
        if not self._segmenter.supports_image(pixels):
            raise InputError(
                f"{task.path} is greyscale, and no classical method segments tumours reliably. "
                "Train a segmenter with jbc train DATA --config segment, and pass the run as "
                "--run; or pass --method bright, which selects the largest bright object.",
                code=_NO_DEFAULT_METHOD,
            )
        return pixels, ground_truth


def _parse_options(**settings: object) -> DataOptions:
    """Build validated `DataOptions` from `settings`, ignoring entries whose value is None."""
    values = {name: value for name, value in settings.items() if value is not None}
    try:
        return DataOptions.model_validate(values)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        reason = error.get("ctx", {}).get("error", error["msg"])
        raise InputError(
            f"Invalid value {error['input']!r} for {error['loc'][0]}: {reason}.",
            code="invalid_option_value",
        ) from None


def _list_tasks(
    paths: str | Path | Sequence[str | Path],
    mask_directory: str | Path | None,
    options: DataOptions,
    decoding_options: DataOptions,
) -> list[_Task]:
    """Return a task, with ground-truth mask paths and an output name, for each frame in `paths`."""
    frames = _list_frames(paths, options.path, decoding_options)
    # A ground-truth mask file covers one frame, so no masks are looked up for multi-frame files.
    image_paths = [path for path, frame in frames if not frame.number]
    mask_paths: Mapping[Path, Sequence[Path]] = {}
    if mask_directory is None:
        mask_paths = locate_masks(list_source_paths(paths), image_paths, options)
    elif image_paths:
        mask_paths = find_ground_truth_masks(image_paths, Path(mask_directory).expanduser())
    all_mask_paths = set(chain.from_iterable(mask_paths.values()))
    require_known_foreground(all_mask_paths, options.mask_values)

    # Exclude the ground-truth mask files, which a shell pattern such as *.png also matches.
    frames = [(path, frame) for path, frame in frames if path not in all_mask_paths]
    names = build_output_names([path for path, _ in frames], [frame.number for _, frame in frames])
    return [
        _Task(path, frame, name, mask_paths.get(path))
        for (path, frame), name in zip(frames, names, strict=True)
    ]


def _list_frames(
    paths: object, path_template: str, decoding_options: DataOptions
) -> list[tuple[Path, Frame]]:
    """Return the file path and the `Frame` of each distinct frame in `paths`, in input order."""
    decoding = decoding_options.model_dump(include={"bits", "dicom_as_stored"})
    options = DataOptions(path=path_template, laterality_column="none", **decoding)
    frames: dict[tuple[str, int], tuple[Path, Frame]] = {}
    for image in load_dataset(paths, options, spec=InputSpec()).image_refs:
        frame = get_frame(image)
        if not isinstance(frame.file, Path):
            raise InputError(
                "paths must be image files, directories or manifests, not images in memory, but "
                f"got an image of type {type(frame.file).__name__}. Save each image to a file.",
                code="invalid_source_type",
            )
        key = os.path.abspath(frame.file), frame.number  # noqa: PTH100
        frames.setdefault(key, (frame.file, frame))
    return list(frames.values())


def _require_unused_outputs(directory: Path, tasks: Sequence[_Task], writes_dice: bool) -> None:
    """Raise `InputError` if any output file of `tasks` exists in `directory`."""
    names = [task.output_name for task in tasks]
    names += [f"{_OVERLAY_DIRECTORY}/{task.output_name}" for task in tasks]
    if writes_dice:
        names.append(_DICE_FILE)
    require_unused_paths(directory, names)


def _write_in_threads(
    writer: _MaskWriter, tasks: Iterable[_Task]
) -> Iterator[_ResultRow | InputError]:
    """Yield the outcomes of `tasks`, serially until one succeeds, and then from several threads.

    A data set that is rejected at its first image therefore produces no file.
    """
    remaining_tasks = iter(tasks)
    for task in remaining_tasks:
        outcome = writer.write(task)
        yield outcome
        if not isinstance(outcome, InputError):
            break
    yield from map_in_threads(writer.write, remaining_tasks)


def _collect_rows(
    outcomes: Iterable[_ResultRow | InputError], on_error: Callable[[InputError], None] | None
) -> pd.DataFrame:
    """Return the result rows in `outcomes` as a table.

    Each error in `outcomes` is passed to `on_error`, or raised if `on_error` is None.
    """
    rows = []
    error_count = 0
    for outcome in outcomes:
        if not isinstance(outcome, InputError):
            rows.append(outcome)
        # A greyscale data set gets one error, rather than one per image.
        elif on_error is None or (outcome.code == _NO_DEFAULT_METHOD and not rows):
            raise outcome
        else:
            on_error(outcome)
            error_count += 1
    if not rows:
        raise InputError(
            f"None of the images could be segmented ({error_count} failed). Correct the error "
            "reported for each image.",
            code="no_readable_input",
        )
    return pd.DataFrame(rows)


def _log_dice(scores: pd.Series, tasks: Sequence[_Task]) -> None:
    """Log the mean of the Dice `scores`, and the images of `tasks` without a ground-truth mask."""
    unscored_paths = [task.path for task in tasks if task.ground_truth_paths is None]
    if unscored_paths:
        log.warning(
            "Dice is not computed for images without a ground-truth mask: %s.",
            format_truncated_list(unscored_paths, 3),
        )
    if scores.count():
        log.info("Mean Dice %.3f over %d images.", scores.mean(), scores.count())
