import numpy as np

from jbc.segmentation.baselines.windows import compute_window_scores


def compute_brightness(windows):
    return windows.mean((1, 2, 3)) / 255


def test_compute_window_scores_averages_overlapping_windows():
    pixels = np.random.default_rng(0).integers(256, size=(61, 90, 3), dtype=np.uint8)
    window_maps = []
    for top in [*range(0, 51, 2), 51]:
        for left in range(0, 81, 2):
            window = np.s_[top : top + 10, left : left + 10]
            window_maps.append(np.full((61, 90), np.nan))
            window_maps[-1][window] = pixels[window].mean() / 255
    scores = compute_window_scores(pixels, compute_brightness, 10, 2)
    np.testing.assert_allclose(scores, np.nanmean(window_maps, axis=0), 1e-5)


def test_compute_window_scores_clips_window_to_small_image():
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    np.testing.assert_allclose(
        compute_window_scores(pixels, compute_brightness, 64, 16), pixels.mean() / 255, 1e-5
    )


def test_compute_window_scores_skips_uniform_background():
    pixels = np.zeros((16, 48, 3), np.uint8)
    pixels[::2, 32:] = 200
    scores = compute_window_scores(pixels, lambda windows: np.ones(len(windows)), 16, 16)
    assert scores[0].tolist() == [0] * 32 + [1] * 16
