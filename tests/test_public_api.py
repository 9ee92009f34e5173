"""The public API is discoverable and documented, and its docstring examples run."""

import ast
import doctest
import inspect
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jbc
from tools.generators import api_reference

PUBLIC_OBJECTS = {
    name: value
    for module_name in api_reference.PUBLIC_MODULES
    for name, value in api_reference.iter_public_objects(module_name)
}
PUBLIC_FUNCTIONS = [name for name, value in PUBLIC_OBJECTS.items() if not inspect.isclass(value)]


def test_dir_lists_public_names_without_importing_jax():
    code = "import sys, jbc; print(*dir(jbc)); assert 'jax' not in sys.modules"
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"Model", "train", "load", "swarm"} <= set(names)
    assert all(hasattr(jbc, name) and not name.startswith("_") for name in names)


def test_every_input_error_has_code():
    locations = [
        f"{file}:{node.lineno}"
        for file in Path(jbc.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "InputError"
        and "code" not in [keyword.arg for keyword in node.keywords]
    ]
    assert locations == []


def test_api_reference_is_up_to_date():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.render_page()


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_function_documents_arguments_result_and_example(name):
    function = PUBLIC_OBJECTS[name]
    docstring, signature = api_reference.parse_docstring(function), inspect.signature(function)
    documented_names = {parameter.arg_name.lstrip("*") for parameter in docstring.params}
    assert documented_names == set(signature.parameters) - {"self"}
    assert docstring.returns or signature.return_annotation in (None, "None")
    assert docstring.examples


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_example_prints_documented_output(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = PUBLIC_OBJECTS[name]
    module_name = max(filter(name.startswith, api_reference.PUBLIC_MODULES), key=len)
    module = import_module(module_name)
    namespace = {"jax": jax, "jbc": jbc, "jnp": jnp, "np": np, "pd": pd}
    namespace |= {public_name: getattr(module, public_name) for public_name in module.__all__}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(value), namespace, name, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert runner.run(example).failed == 0
