"""Decide which images are omitted from a run's figures because of possible burnt-in text."""

from jbc.data.dataset import DataOptions
from jbc.data.demo import is_demo_file
from jbc.errors import InputError
from jbc.io.images import ImageRef, read_frame_provenance
from jbc.io.lesions import get_frame
from jbc.io.tiling import is_slide_file


def should_withhold_image(source: ImageRef, options: DataOptions) -> bool:
    """Return whether figures must replace the pixels of `source` with a coarse map."""
    return not options.burnt_in_pictures and can_contain_identifying_text(source)


def can_contain_identifying_text(source: ImageRef) -> bool:
    """Return whether the pixels of `source` may contain text that identifies the patient.

    The result is False only for a demo image, or if the file's header rules out burnt-in text.
    The pixels are not examined: no detector finds text of every colour, size and handwriting.
    """
    frame = get_frame(source)
    if is_demo_file(frame.file):
        return False
    try:
        # A slide's scanned area may include handwriting or a part of its label.
        if is_slide_file(frame):
            return True
        return read_frame_provenance(frame).may_have_burnt_in_text is not False
    except InputError:  # The file has changed since it was scored.
        return True
