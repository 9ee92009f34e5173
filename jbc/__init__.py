"""Train, tune and evaluate breast-image classifiers. For research, not diagnosis.

The public names are imported on first use, so that `jbc --help` does not import JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jbc.errors import InputError
from jbc.runtime.library_settings import apply_library_settings

if TYPE_CHECKING:
    from jbc.commands.ablate import ablate as ablate
    from jbc.commands.audit import audit as audit
    from jbc.commands.calibrate import calibrate as calibrate
    from jbc.commands.compare import compare as compare
    from jbc.commands.embed import embed as embed
    from jbc.commands.evaluate import evaluate as evaluate
    from jbc.commands.features import extract_features as extract_features
    from jbc.commands.heatmaps import write_heat_maps as write_heat_maps
    from jbc.commands.search import search as search
    from jbc.commands.segment import segment as segment
    from jbc.commands.train import train as train
    from jbc.config.schema import Config as Config
    from jbc.config.schema import load_config as load_config
    from jbc.estimator import ImageClassifier as ImageClassifier
    from jbc.model.model import Model as Model
    from jbc.runs.model_store import load as load
    from jbc.runs.results import Results as Results
    from jbc.runtime.process import tune_process as tune_process

_DEFINING_MODULES = {
    "Config": "jbc.config.schema",
    "ImageClassifier": "jbc.estimator",
    "Model": "jbc.model.model",
    "Results": "jbc.runs.results",
    "ablate": "jbc.commands.ablate",
    "audit": "jbc.commands.audit",
    "calibrate": "jbc.commands.calibrate",
    "compare": "jbc.commands.compare",
    "embed": "jbc.commands.embed",
    "evaluate": "jbc.commands.evaluate",
    "extract_features": "jbc.commands.features",
    "load": "jbc.runs.model_store",
    "load_config": "jbc.config.schema",
    "search": "jbc.commands.search",
    "segment": "jbc.commands.segment",
    "train": "jbc.commands.train",
    "tune_process": "jbc.runtime.process",
    "write_heat_maps": "jbc.commands.heatmaps",
}
_PUBLIC_SUBPACKAGES = ("features", "nn", "selection", "swarm")
__all__ = ["InputError", *_DEFINING_MODULES]


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_SUBPACKAGES:
        return import_module(f"jbc.{name}")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'jbc' has no attribute {name!r}")
    value = getattr(import_module(_DEFINING_MODULES[name]), name)
    if name != "tune_process" and not isinstance(value, type):
        value = apply_library_settings()(value)
        # pickle finds a function by its module, and must get this wrapper back.
        value.__module__ = __name__
    return globals().setdefault(name, value)


def __dir__() -> list[str]:
    return [*__all__, *_PUBLIC_SUBPACKAGES]
