import jax
import pytest
import pywt

from jbc_kernels import MODES
from jbc_kernels._boundary import extend


def test_modes_match_pywavelets():
    assert sorted(MODES) == sorted(pywt.Modes.modes)


@pytest.mark.parametrize("mode", MODES)
def test_extend_matches_pywavelets_for_margins_longer_than_signal(mode, rng, x64, assert_close):
    signals = [rng.normal(size=n) for n in (2, 5)]
    actual = jax.jit(lambda xs: [extend(x, 0, 13, 12, mode) for x in xs])(signals)
    expected = [pywt.pad(x, (13, 12), mode)[: len(x) + 25] for x in signals]
    assert_close(actual, expected)
