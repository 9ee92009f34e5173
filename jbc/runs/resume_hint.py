"""The hint that an interrupted command prints.

This module is separate so that `jbc --help` need not import `jbc.runs.directory`.
"""

from pathlib import Path

open_run_paths: list[Path] = []
"""The resumable runs that this process has open, outermost first."""


def format_resume_hint() -> str:
    """Return the instruction to resume the outermost open run, or "" if there is none."""
    if not open_run_paths:
        return ""
    return (
        "Completed steps are saved. To continue, repeat the command with "
        f"--out {open_run_paths[0]} --resume."
    )
