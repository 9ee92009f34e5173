import inspect
import re
from pathlib import Path

import pytest

from jbc import selection, swarm

PUBLIC_MEMBERS = {
    name: getattr(package, name)
    for package in (swarm, selection)
    for name in package.__all__
    if not name.isupper()
}


def test_swarm_manual_examples_run():
    text = (Path(__file__).parents[2] / "docs/swarm.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("name", PUBLIC_MEMBERS)
def test_public_docstring_has_required_sections(name):
    member = PUBLIC_MEMBERS[name]
    sections = ["Args", "Example"] if inspect.isclass(member) else ["Args", "Returns", "Example"]
    for section in sections:
        assert f"\n{section}:\n" in inspect.getdoc(member)
