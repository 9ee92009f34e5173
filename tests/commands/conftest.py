"""Finished runs that several test modules share."""

import pytest

import jbc


@pytest.fixture(scope="session")
def run(images, small_config, tmp_path_factory):
    """The results of training on a single hold-out split."""
    return jbc.train(images, small_config, out=tmp_path_factory.mktemp("single") / "run")


@pytest.fixture(scope="session")
def folds(images, small_config, tmp_path_factory):
    """The results of 3-fold cross-validation."""
    config = small_config.with_values({"split.folds": 3})
    return jbc.train(images, config, out=tmp_path_factory.mktemp("folds") / "run")
