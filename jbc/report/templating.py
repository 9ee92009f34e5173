"""Render the Jinja templates of the report, its charts and the files in `paper/`."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from scipy.special import expit

from jbc.errors import escape_control_characters
from jbc.evaluation.formatting import format_estimate, format_interval
from jbc.evaluation.shortcuts import ShortcutStrength

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # At the start of a row, LaTeX would parse these as arguments of the preceding line break.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def render(template_name: str, **context: Any) -> str:
    """Return `template_name` rendered with the variables `context`, control characters escaped."""
    template = _get_environment().get_template(template_name)
    return escape_control_characters(template.render(context))


def write_text_file(path: Path, text: str) -> None:
    """Write `text` as UTF-8, escaping the surrogates that undecodable file names contain."""
    path.write_text(text, encoding="utf-8", errors="backslashreplace")


def _format_percentage(fraction: float) -> str:
    """Return `fraction` as a percentage, with one decimal place if within 0.01 of 0 or 1."""
    decimal_count = 1 if 0 < min(fraction, 1 - fraction) < 0.01 else 0
    return f"{fraction:.{decimal_count}%}"


def _escape_latex(text: object) -> str:
    """Return `text` as a single line in which LaTeX's special characters are escaped."""
    line = escape_control_characters(re.sub(r"[\s\x00-\x1f]+", " ", str(text)))
    return line.translate(str.maketrans(_LATEX_ESCAPES))


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jbc.report"),
        autoescape=jinja2.select_autoescape(("html", "svg")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "estimate": format_estimate,
        "interval": format_interval,
        "percent": _format_percentage,
        "probability": expit,
        "latex": _escape_latex,
        "shortcut_strength": lambda value: ShortcutStrength(value).description,
    }
    return environment
