"""Image transforms for JAX: pure functions on arrays with any number of leading batch axes.

`_api` lists the public names. That module is imported on the first attribute access, so
`import jbc_kernels` does not import JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jbc_kernels._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            api = import_module("jbc_kernels._api")
            if hasattr(api, name):
                return getattr(api, name)
        raise AttributeError(f"module 'jbc_kernels' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return import_module("jbc_kernels._api").__all__
