"""Generate docs/api.md from the docstrings of the public API.

python -m tools.generators.api_reference
"""

import inspect
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import docstring_parser

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
PUBLIC_MODULES = ("jbc", "jbc.features", "jbc.nn", "jbc.selection", "jbc.swarm", "jbc_kernels")
_INTRODUCTION = """# API reference

This page is generated from the docstrings by `python -m tools.generators.api_reference`.
[Python](python.md), [Kernels](kernels.md) and [Optimisers](swarm.md) introduce the same API.

The examples assume these imports: `jax`, `jbc`, `jax.numpy as jnp`, `numpy as np`, `pandas as pd`,
and the public names of their own module.
"""


def iter_public_objects(module_name: str) -> Iterator[tuple[str, Any]]:
    """Yield the qualified name and value of each exported callable, and of its public methods.

    A method is public if its docstring has an `Example` section.
    """
    module = import_module(module_name)
    for name in sorted(module.__all__, key=str.casefold):
        value = getattr(module, name)
        if not getattr(value, "__module__", "").startswith("jbc"):
            continue
        yield f"{module_name}.{name}", value
        for member_name in vars(value) if inspect.isclass(value) else ():
            member = getattr(value, member_name, None)
            is_method = inspect.isroutine(member) and not member_name.startswith("_")
            if is_method and parse_docstring(member).examples:
                yield f"{module_name}.{name}.{member_name}", member


def parse_docstring(value: Any) -> docstring_parser.Docstring:
    """Parse the Google-style docstring of a function or class."""
    return docstring_parser.parse(inspect.getdoc(value) or "", docstring_parser.Style.GOOGLE)


def format_signature(name: str, function: Any) -> str:
    """Format a call of `function` with its parameter names and literal defaults."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self":
            continue
        is_literal = isinstance(parameter.default, str | int | float | tuple | None)
        default = parameter.default if is_literal or parameter.default is parameter.empty else ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=...")


def format_entry(name: str, value: Any) -> str:
    """Format the docstring of one function or class as a Markdown section."""
    docstring = parse_docstring(value)
    paragraphs = [f"### {name}"]
    if not inspect.isclass(value):
        paragraphs.append(f"`{format_signature(name.rpartition('.')[2], value)}`")
    paragraphs.append((docstring.description or "").strip())
    items = [f"- `{item.arg_name}`: {_join_lines(item.description)}" for item in docstring.params]
    paragraphs.append("\n".join(items))
    if docstring.returns:
        paragraphs.append(f"**Returns.** {_join_lines(docstring.returns.description)}")
    for error in docstring.raises:
        paragraphs.append(f"**Raises** `{error.type_name}`. {_join_lines(error.description)}")
    for example in docstring.examples:
        code = (example.description or "").replace("  # doctest: +SKIP", "")
        paragraphs.append(f"```pycon\n{code}\n```")
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _join_lines(text: str | None) -> str:
    return " ".join((text or "").split())


def render_page() -> str:
    """Return the text of docs/api.md."""
    sections = [_INTRODUCTION]
    for module_name in PUBLIC_MODULES:
        sections.append(f"## {module_name}\n")
        sections += [format_entry(name, value) for name, value in iter_public_objects(module_name)]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
