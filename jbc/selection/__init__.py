"""Feature selection: filter methods, and wrapper methods that search masks with a swarm."""

from typing import TYPE_CHECKING, Any

from jbc.selection.costs import subset_errors
from jbc.selection.options import SelectionOptions
from jbc.selection.relief import relieff
from jbc.selection.scc import scc_filter
from jbc.selection.search import Selection, select_features

if TYPE_CHECKING:
    from jbc.selection.selector import SwarmSelector

__all__ = [
    "Selection",
    "SelectionOptions",
    "SwarmSelector",
    "relieff",
    "scc_filter",
    "select_features",
    "subset_errors",
]


def __getattr__(name: str) -> Any:
    # Importing scikit-learn takes about a second, and only `SwarmSelector` needs it.
    if name == "SwarmSelector":
        from jbc.selection.selector import SwarmSelector

        return SwarmSelector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
