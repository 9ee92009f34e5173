"""Check the strips and tiles of a TIFF page, each of which is a separate compressed stream."""

from typing import Any

from jbc.io.integrity import require_intact

# The TIFF compression codes of JPEG, JPEG 2000 and WebP. The decoders of the other compression
# schemes report corrupt data themselves.
_CHECKED_COMPRESSIONS = (7, 33007, 34892, 33003, 33004, 33005, 34712, 34927, 50001)


def require_intact_segment(page: Any, content: bytes) -> None:
    """Raise `UnreadableImageError` if `content`, a strip or tile of `page`, is corrupt."""
    if page.compression not in _CHECKED_COMPRESSIONS:
        return
    # The shared tables are a JPEG stream too. Without its end marker, it is a valid prefix.
    tables = (page.jpegtables or b"").rpartition(b"\xff\xd9")[0]
    require_intact(tables + content)


def require_intact_page(page: Any) -> None:
    """Raise `UnreadableImageError` if any strip or tile of the tifffile `page` is corrupt."""
    if page.compression not in _CHECKED_COMPRESSIONS:
        return
    for content, _ in page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts):
        if content:
            require_intact_segment(page, content)
