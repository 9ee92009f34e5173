"""Regenerate the "Keys" section of docs/config.md from the fields of the option tables.

python -m tools.generators.config_page
"""

import json
from itertools import groupby
from pathlib import Path

from jbc.config.schema import CONFIG_FIELDS

PAGE = Path(__file__).parents[2] / "docs" / "config.md"
HEADING = "## Keys"


def render_page() -> str:
    """Return the current page up to `HEADING`, followed by every key, grouped by table."""
    introduction, _, _ = PAGE.read_text(encoding="utf-8").partition(f"{HEADING}\n")
    lines = [introduction + HEADING]
    top_level_first = sorted(CONFIG_FIELDS, key=lambda key: "." in key)
    for table_name, keys in groupby(top_level_first, lambda key: key.rpartition(".")[0]):
        lines += ["", f"### [{table_name}]", ""] if table_name else [""]
        lines += [_format_entry(key) for key in keys]
    return "\n".join(lines) + "\n"


def _format_entry(key: str) -> str:
    """Return the Markdown list item with the default and the description of `key`."""
    field = CONFIG_FIELDS[key]
    default = round(field.default, 6) if isinstance(field.default, float) else field.default
    return f"- `{key}` (`{json.dumps(default)}`): {field.description}"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
