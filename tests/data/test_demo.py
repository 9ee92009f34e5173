import numpy as np
from sklearn.metrics import roc_auc_score

from jbc.data.demo import DEMO_SIZE_PX, draw_slide
from jbc.io.images.traits import is_histology_image


def test_draw_slide_has_dark_nest_and_class_independent_brightness():
    malignant = np.arange(60) % 2
    slides = [
        draw_slide(np.random.default_rng(seed), bool(label)) for seed, label in enumerate(malignant)
    ]
    rows, columns = np.mgrid[:DEMO_SIZE_PX, :DEMO_SIZE_PX]
    for image, (x, y, radius) in slides:
        red, nest = np.asarray(image)[..., 0], np.hypot(columns - x, rows - y) < radius
        assert is_histology_image(image) and red[nest].mean() < 0.85 * red[~nest].mean()
    assert abs(roc_auc_score(malignant, [np.mean(image) for image, _ in slides]) - 0.5) < 0.2
