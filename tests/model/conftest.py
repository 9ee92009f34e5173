from dataclasses import replace

import jax
import numpy as np
import pytest

from jbc.classifiers.calibration import Population
from jbc.classifiers.cases import InnerFolds
from jbc.classifiers.head import build_cross_validation_mask
from jbc.classifiers.scaling import Scaling
from jbc.config.schema import Config
from jbc.model.context import DevelopmentSet, FitContext
from jbc.model.heads import build_head
from jbc.runtime.step_store import NULL_STEP_STORE


@pytest.fixture(scope="session")
def build_context():
    """Return a function that builds the `FitContext` of some cases, with three inner folds.

    The upper half of the classes is malignant. `values` are config keys.
    """

    def build(cases, values=None, categorical=()):
        config, key = Config().with_values(values or {}), jax.random.key(0)
        malignant = np.arange(cases.classes) >= cases.classes // 2
        population = Population.from_cases(cases, malignant, config.decision)
        development = DevelopmentSet(cases, np.zeros(len(cases), bool), (), population, categorical)
        context = FitContext.create(development, build_head(config), config, key, NULL_STEP_STORE)
        training_mask = build_cross_validation_mask(cases, 3, np.random.default_rng(0))
        folds = InnerFolds(cases, Scaling(), training_mask, training_mask[:, :0], 0.5, key)
        return replace(context, folds=folds)

    return build
