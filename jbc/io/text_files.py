"""Read small, user-edited text files, checking the file size and the encoding."""

from pathlib import Path

from jbc.errors import InputError


def require_file_size(path: Path, max_mib: int, description: str) -> None:
    """Raise `InputError` if the file at `path` is larger than `max_mib` MiB.

    `description` names the file type in the message, such as "a CSV file".
    """
    size_mib = path.stat().st_size / 2**20
    if size_mib > max_mib:
        raise InputError(
            f"{path} has {size_mib:,.1f} MiB, but the limit for {description} is {max_mib:,} MiB.",
            code="file_too_large",
        )


def read_text(path: Path, max_mib: int, description: str) -> str:
    """Return the text of the UTF-8 file at `path`, whose size may not exceed `max_mib` MiB."""
    require_file_size(path, max_mib, description)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text: the byte 0x{error.object[error.start]:02x} cannot be "
            f"decoded, and {description} must be UTF-8. Save the file as UTF-8.",
            code="invalid_text_encoding",
        ) from None
