"""The baseline of the whole-job benchmark: the same pipeline, written with other libraries.

    python -m tools.benchmarks.peers.whole_job BREAKHIS [--seed N]

Pillow decodes the images. PyTorch's ResNet-18 pools four stages at native resolution, and
PyWavelets and scikit-image compute texture features. timm's DINOv2 embeds about as many nuclei-rich
tiles as jbc does, and a stain-augmented copy of the first. In each of five folds, mealpy's GWO
(30 × 50) selects features with scikit-learn's ridge, logistic regression classifies, and a
stain-invariant ridge scores out-of-distribution images. Unlike jbc, the script reads the
magnification from the file name, and computes no controls, confidence intervals or report. It
prints the AUC and the seconds of each step.
"""

import argparse
import json
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pywt
import timm
import torch
from mealpy import GWO, FloatVar
from PIL import Image
from scipy.ndimage import uniform_filter
from skimage.color import hed2rgb, rgb2hed
from skimage.feature import graycomatrix, graycoprops
from skimage.filters import threshold_otsu
from sklearn.covariance import ShrunkCovariance
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from tools.benchmarks.peers.resnet import load_pretrained

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
PROPERTIES = ("contrast", "dissimilarity", "homogeneity", "energy", "correlation", "entropy")
DINO, TILE = "vit_small_patch14_reg4_dinov2.lvd142m", 224
seconds = Counter()


@contextmanager
def time_step(step):
    start = time.perf_counter()
    yield
    seconds[step] += time.perf_counter() - start


def normalize_images(images):
    return ((torch.from_numpy(np.array(images)) / 255 - MEAN) / STD).permute(0, 3, 1, 2)


@torch.inference_mode()
def embed_image(model, image):
    stages = model(normalize_images([image]))
    return torch.cat([maps.mean(dim=(0, 2, 3)) for maps in stages]).numpy()


def select_tiles(image, rng):
    """Return the densest tiles plus a restained copy of the first, and each patch's nuclei
    fraction.
    """
    pixels = np.asarray(image)
    density = uniform_filter(rgb2hed(pixels)[..., 0], 3)
    nuclei = (density > threshold_otsu(density)).astype(np.float32)
    window_density = uniform_filter(nuclei, TILE, origin=-(TILE // 2))[: 1 - TILE, : 1 - TILE]
    tiles, nuclei_fractions = [], []
    for _ in range(round(nuclei.size / 2 / TILE**2)):
        top, left = np.unravel_index(window_density.argmax(), window_density.shape)
        window_density[
            max(0, top - TILE + 1) : top + TILE, max(0, left - TILE + 1) : left + TILE
        ] -= 1
        box = np.s_[top : top + TILE, left : left + TILE]
        tiles.append(pixels[box])
        nuclei_fractions.append(nuclei[box].reshape(16, 14, 16, 14).mean((1, 3)).ravel())
    restained = hed2rgb(rgb2hed(tiles[0]) * np.exp(rng.normal(0, 0.35, 3)))
    return [*tiles, (255 * restained).astype(np.uint8)], np.array(
        [*nuclei_fractions, nuclei_fractions[0]]
    )


@torch.inference_mode()
def embed_tiles(model, tiles, nuclei_fractions):
    tokens = model.forward_features(normalize_images(tiles))[:, model.num_prefix_tokens :].numpy()
    weights = nuclei_fractions**2 + 1e-6
    pooled = np.einsum("kp,kpc->kc", weights / weights.sum(1, keepdims=True), tokens)
    return pooled[:-1].mean(0), pooled[-1] - pooled[0]


def score_stain_invariant(tiles, labels, train):
    scaler = StandardScaler().fit((pooled := tiles[:, 0])[train])
    shifts = tiles[train, 1] / scaler.scale_
    directions = np.linalg.svd(shifts, full_matrices=False)[2][:96]
    projected = (standard := scaler.transform(pooled)) - standard @ directions.T @ directions
    ridge = RidgeClassifier(1000, class_weight="balanced").fit(projected[train], labels[train])
    return ridge.decision_function(projected)


def compute_in_distribution_weight(deep, train, test):
    distances = ShrunkCovariance(shrinkage=0.3).fit(deep[train]).mahalanobis(deep[test])
    return np.interp(distances, np.quantile(distances, [0.6, 0.95]), [1, 0])


def compute_texture_features(image):
    grey = np.asarray(image.convert("L"))
    approximation, *details = pywt.wavedec2(grey / np.float32(255), "db4", level=3)
    bands = [approximation, *(band for level in details for band in level)]
    statistics = [(np.abs(band).mean(), band.std(), np.mean(band**2)) for band in bands]
    counts = graycomatrix(grey // 32, [1], np.arange(4) * np.pi / 4, 8, symmetric=True, normed=True)
    return np.append(statistics, [graycoprops(counts, name).mean() for name in PROPERTIES])


def select_features(features, labels, patients, seed):
    folds = list(StratifiedGroupKFold(3).split(features, labels, patients))

    def compute_cost(position):
        selected = features[:, position > 0.5]
        if not selected.size:
            return 1.0
        errors = []
        for train, validation in folds:
            scores = (
                Ridge().fit(selected[train], 2 * labels[train] - 1).predict(selected[validation])
            )
            errors.append(np.mean((scores > 0) != labels[validation]))
        return 0.99 * np.mean(errors) + 0.01 * selected.shape[1] / features.shape[1]

    bounds = FloatVar(np.zeros(features.shape[1]), np.ones(features.shape[1]))
    problem = {"obj_func": compute_cost, "bounds": bounds, "minmax": "min", "log_to": None}
    # These small matrix products are faster on one thread.
    with threadpool_limits(1):
        return GWO.OriginalGWO(epoch=50, pop_size=30).solve(problem, seed=seed).solution > 0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    paths = sorted(args.data.rglob("SOB_*.*g"))
    labels = np.array([path.name.startswith("SOB_M") for path in paths], int)
    patients = np.array([path.name.split("-")[2].rstrip("ABCDEFGH") for path in paths])
    model, rows = load_pretrained(18).to(memory_format=torch.channels_last), []
    dino = timm.create_model(DINO, pretrained=True, img_size=TILE).eval()
    rng, tiles = np.random.default_rng(args.seed), []
    for path in paths:
        with time_step("decoding"):
            image = Image.open(path).convert("RGB")
        with time_step("trunk"):
            deep = embed_image(model, image)
        with time_step("texture"):
            rows.append(np.append(deep, compute_texture_features(image)))
        with time_step("tiles"):
            tile_batch = select_tiles(image.reduce(2 if "-400-" in path.name else 1), rng)
        with time_step("transformer"):
            tiles.append(embed_tiles(dino, *tile_batch))

    fold_aucs, table = [], np.array(rows, np.float32)
    splitter = StratifiedGroupKFold(5, shuffle=True, random_state=args.seed)
    for train, test in splitter.split(table, labels, patients):
        features = StandardScaler().fit(table[train]).transform(table)
        with time_step("selection"):
            selected = features[
                :, select_features(features[train], labels[train], patients[train], args.seed)
            ]
        classifier = LogisticRegression(C=0.1, class_weight="balanced", max_iter=1000)
        scores = classifier.fit(selected[train], labels[train]).decision_function(selected[test])
        robust = score_stain_invariant(np.array(tiles), labels, train)[test]
        weight = compute_in_distribution_weight(features[:, : len(deep)], train, test)
        scores = weight * scores / scores.std() + (1 - weight) * robust / robust.std()
        fold_aucs.append(roc_auc_score(labels[test], scores))
    print(json.dumps({"auc": np.nanmean(fold_aucs), "seconds": seconds}))


if __name__ == "__main__":
    main()
