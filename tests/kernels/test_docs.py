import inspect
import re
from pathlib import Path

import pytest

import jbc_kernels

MANUAL = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text(encoding="utf-8")


def test_kernels_manual_examples_run():
    examples = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_kernels_manual_mentions_every_public_name():
    assert [name for name in jbc_kernels.__all__ if not re.search(rf"`{name}\b", MANUAL)] == []


@pytest.mark.parametrize("name", [name for name in jbc_kernels.__all__ if not name.isupper()])
def test_public_docstring_has_required_sections_and_names_every_parameter(name):
    member = getattr(jbc_kernels, name)
    sections = ["Args", "Example"] if inspect.isclass(member) else ["Args", "Returns", "Example"]
    for label in [*sections, *inspect.signature(member).parameters]:
        assert re.search(rf"^ *{label}:", member.__doc__, re.MULTILINE), label
