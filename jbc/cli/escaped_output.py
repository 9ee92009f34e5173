"""Escape control characters in everything that a command writes to standard output."""

from typing import IO, Any

from jbc.errors import escape_control_characters


class EscapedStream:
    """A stream proxy that escapes control characters on write. Bytes are decoded as UTF-8."""

    def __init__(self, stream: IO[Any]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._stream, name)
        # click writes bytes to the buffer of a text stream.
        return EscapedStream(attribute) if name == "buffer" else attribute

    def write(self, content: str | bytes) -> int:
        """Write `content` with control characters escaped, and return `len(content)`."""
        if isinstance(content, str):
            self._stream.write(escape_control_characters(content))
        else:
            text = bytes(content).decode(errors="backslashreplace")
            self._stream.write(escape_control_characters(text).encode())
        return len(content)
