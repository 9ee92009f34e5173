"""Progress bars on standard error."""

import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_active_displays: list[Progress] = []


def track_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `items`, with a progress bar if the main thread is writing to a terminal."""
    if not console.is_terminal or threading.current_thread() is not threading.main_thread():
        return items
    return _iterate_with_display(items, description, total)


def track_subtask(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`, with a progress bar below the active bar of `track_progress`.

    This function may be called from any thread.
    """
    # The main thread may close the display at any time, so the list is read only once.
    displays = _active_displays.copy()
    if not displays:
        yield from items
        return
    display = displays[-1]
    task = display.add_task(description, total=total)
    try:
        for item in items:
            yield item
            display.advance(task)
    finally:
        display.remove_task(task)


def _iterate_with_display(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    with Progress(console=console, transient=True) as display:
        _active_displays.append(display)
        try:
            yield from display.track(items, total, description=description)
        finally:
            _active_displays.remove(display)
