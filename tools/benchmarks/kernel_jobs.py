"""Build the jobs of the kernel benchmark: jbc's kernel and its peers, on the same images.

Every implementation receives float32 images in its native array type, and builds its filters or
windows outside the timed call. Peers are imported lazily, so a missing one affects only its jobs.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pywt
from scipy import ndimage, signal

import jbc_kernels as kernels

Jobs = dict[str, Callable[[], object]]
LEVEL = 3


def build_loop_job(function: Callable[[np.ndarray], object], images: Any) -> Callable[[], object]:
    """Return a job that calls `function` on each image, for peers that have no batch axis."""
    return lambda: [function(image) for image in images]


def build_jbc_jobs(kernel: Callable[[Any], object], argument: Any) -> Jobs:
    """Return jobs that call `kernel` directly and under an enclosing `jit`."""
    return {"jbc": partial(kernel, argument), "jbc under jit": partial(jax.jit(kernel), argument)}


def build_copy_job(images: np.ndarray) -> Callable[[], object]:
    """Return a job that reads and writes every pixel once: a lower bound for any transform."""
    return partial(jax.jit(jnp.negative), jnp.asarray(images))


def _load_transforms(
    wavelet: str, skip: Sequence[str] = ()
) -> dict[str, tuple[Callable, Callable, Callable]]:
    """Return each library's array conversion, forward transform and inverse transform."""
    import jaxwavelets
    import ptwt
    import torch

    def bind_transforms(library: Any, **options: str) -> tuple[Callable, Callable]:
        forward = partial(library.wavedec2, wavelet=wavelet, mode="symmetric", level=LEVEL)
        return forward, partial(library.waverec2, wavelet=wavelet, **options)

    libraries = {
        "jbc": (jnp.asarray, *bind_transforms(kernels)),
        "jbc under jit": (jnp.asarray, *map(jax.jit, bind_transforms(kernels))),
        "PyWavelets": (np.asarray, *bind_transforms(pywt)),
        "ptwt": (torch.from_numpy, *bind_transforms(ptwt)),
        "jaxwavelets": (jnp.asarray, *(jax.jit(jax.vmap(f)) for f in bind_transforms(jaxwavelets))),
    }
    return {name: functions for name, functions in libraries.items() if name not in skip}


def build_dwt_jobs(images: np.ndarray, wavelet: str) -> Jobs:
    libraries = _load_transforms(wavelet).items()
    jobs = {name: partial(forward, convert(images)) for name, (convert, forward, _) in libraries}
    return {**jobs, "copy": build_copy_job(images)}


def build_idwt_jobs(images: np.ndarray, wavelet: str, skip: Sequence[str]) -> Jobs:
    libraries = _load_transforms(wavelet, skip).items()
    jobs = {
        name: partial(inverse, forward(convert(images)))
        for name, (convert, forward, inverse) in libraries
    }
    return {**jobs, "copy": build_copy_job(images)}


def build_dwt_gradient_jobs(images: np.ndarray, wavelet: str) -> Jobs:
    """Differentiate the coefficients' sum of squares. PyWavelets has no gradients."""
    import torch

    libraries = _load_transforms(wavelet)

    def compute_energy(name: str, x: Any) -> Any:
        return sum((band * band).sum() for band in jax.tree.leaves(libraries[name][1](x)))

    tensor = torch.from_numpy(images).requires_grad_()
    jobs: Jobs = {
        name: partial(jax.jit(jax.grad(partial(compute_energy, name))), jnp.asarray(images))
        for name in ("jbc", "jaxwavelets")
    }
    return {**jobs, "ptwt": lambda: torch.autograd.grad(compute_energy("ptwt", tensor), tensor)}


def build_modwt_jobs(images: np.ndarray, wavelet: str) -> Jobs:
    """Build the MODWT jobs. PyWavelets receives images cropped to a multiple of 2**LEVEL."""
    rows, columns = (length - length % 2**LEVEL for length in images.shape[1:])
    cropped = np.ascontiguousarray(images[:, :rows, :columns])
    return {
        **build_jbc_jobs(
            partial(kernels.modwt2, wavelet=wavelet, level=LEVEL), jnp.asarray(images)
        ),
        "PyWavelets": partial(pywt.swt2, cropped, wavelet, LEVEL, norm=True, trim_approx=True),
    }


def build_glcm_jobs(images: np.ndarray, levels: int) -> Jobs:
    """Build GLCM jobs with four offsets. jbc computes 22 features, and scikit-image six."""
    from skimage.feature import graycomatrix, graycoprops

    def compute_features(image: np.ndarray) -> object:
        matrices = graycomatrix(
            image, [1], np.arange(4) * np.pi / 4, levels, symmetric=True, normed=True
        )
        names = ("contrast", "dissimilarity", "homogeneity", "ASM", "correlation", "entropy")
        return [graycoprops(matrices, name).mean() for name in names]

    quantised = (images * levels).astype(np.uint8)
    return {
        **build_jbc_jobs(
            lambda x: kernels.glcm_features(kernels.glcm(x, levels)), jnp.asarray(quantised)
        ),
        "scikit-image": build_loop_job(compute_features, quantised),
    }


def build_curvelet_jobs(images: np.ndarray) -> Jobs:
    from curvepy import CurveletFrequencyGrid

    scales = int(np.ceil(np.log2(min(images.shape[1:])))) - 3
    grid = cache(lambda: CurveletFrequencyGrid(*images.shape[1:], scales))
    return {
        "jbc": partial(kernels.curvelet, jnp.asarray(images)),
        "curvepy-fdct": build_loop_job(lambda x: grid().forward_transform(x), images),
    }


def build_shearlet_jobs(images: np.ndarray) -> Jobs:
    """Build shearlet jobs. ShearLab uses jbc's scale count with its default windows and shears."""
    from pyshearlab_mind import SLgetShearletSystem2D, SLsheardec2D

    scales = int(np.log2(max(images.shape[1:])) // 2)
    system = cache(lambda: SLgetShearletSystem2D(0, *images.shape[1:], scales))
    return {
        "jbc": partial(kernels.shearlet, jnp.asarray(images)),
        "pyShearLab": build_loop_job(lambda x: SLsheardec2D(x, system()), images),
    }


def build_curvelet_statistics_jobs(images: np.ndarray) -> Jobs:
    return {"jbc": partial(kernels.curvelet_statistics, jnp.asarray(images))}


def build_shearlet_statistics_jobs(images: np.ndarray) -> Jobs:
    return {"jbc": partial(kernels.shearlet_statistics, jnp.asarray(images))}


def build_median_jobs(images: np.ndarray, window: int) -> Jobs:
    import cv2

    jobs = {
        **build_jbc_jobs(partial(kernels.median_filter, size=window), jnp.asarray(images)),
        "SciPy": partial(ndimage.median_filter, images, window, axes=(1, 2)),
    }
    # OpenCV has no float32 median beyond 5 × 5.
    if window <= 5:
        jobs["OpenCV"] = build_loop_job(lambda x: cv2.medianBlur(x, window), images)
    return jobs


def build_wiener_jobs(images: np.ndarray, window: int) -> Jobs:
    return {
        **build_jbc_jobs(partial(kernels.wiener_filter, size=window), jnp.asarray(images)),
        "SciPy": build_loop_job(partial(signal.wiener, mysize=window), images),
    }


def build_hats_jobs(images: np.ndarray) -> Jobs:
    """Build top-hat and black-hat jobs for a disc of radius 7, which scikit-image decomposes."""
    import cv2
    from skimage import morphology

    disc, crosses = morphology.disk(7), morphology.disk(7, decomposition="crosses")

    def apply_scikit_image(x: np.ndarray) -> np.ndarray:
        white, black = morphology.white_tophat(x, crosses), morphology.black_tophat(x, crosses)
        return np.clip(x + white - black, 0, 1)

    def apply_opencv(x: np.ndarray) -> np.ndarray:
        white, black = (
            cv2.morphologyEx(x, op, disc) for op in (cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT)
        )
        return np.clip(x + white - black, 0, 1)

    return {
        **build_jbc_jobs(kernels.hat_contrast, jnp.asarray(images)),
        "scikit-image": build_loop_job(apply_scikit_image, images),
        "OpenCV": build_loop_job(apply_opencv, images),
    }
