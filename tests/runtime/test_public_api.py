"""The source, the kernels and the tools depend only on JAX's public interface."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE_PATHS = sorted(
    path for directory in ("jbc", "kernels", "tools") for path in (ROOT / directory).rglob("*.py")
)


def list_referenced_names(source):
    """List the dotted names that `source` imports or accesses as attributes."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
    return names


def is_private_jax_name(name):
    """Return whether `name` is internal to JAX. All of jaxlib and `jax.lib` is internal."""
    package, *members = name.split(".")
    if package == "jaxlib":
        return True
    has_private_member = any(
        member.startswith("_") and not member.endswith("__") for member in members
    )
    return package == "jax" and (has_private_member or members[:1] == ["lib"])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from jax._src.interpreters import pxla", True),
        ("from jax import _src", True),
        ("from jaxlib import xla_client", True),
        ("import jax.lib", True),
        ("jax._src.config.trace_context()", True),
        ("from jax.experimental import multihost_utils", False),
        ("jax.__version__", False),
    ],
)
def test_is_private_jax_name_classifies_references(source, expected):
    assert any(is_private_jax_name(name) for name in list_referenced_names(source)) == expected


def test_no_module_references_private_jax_names():
    assert SOURCE_PATHS
    violations = [
        f"{path.relative_to(ROOT)}: {name}"
        for path in SOURCE_PATHS
        for name in list_referenced_names(path.read_text(encoding="utf-8"))
        if is_private_jax_name(name)
    ]
    assert violations == []
