"""The public names of `jbc_kernels`."""

from jbc_kernels._boundary import MODES
from jbc_kernels._boxes import (
    box_hessian,
    box_sums,
    haar_responses,
    hessian_response,
    integral_image,
)
from jbc_kernels._coefficients import Coefficients
from jbc_kernels._curvelet import (
    curvelet,
    curvelet_band_names,
    curvelet_statistics,
    inverse_curvelet,
)
from jbc_kernels._denoise import median_filter, wiener_filter, wienmed
from jbc_kernels._dwt import dwt, dwt2, idwt, idwt2, wavedec, wavedec2, waverec, waverec2
from jbc_kernels._dwtn import dwtn, idwtn, wavedecn, waverecn
from jbc_kernels._glcm import glcm, glcm3, quantise
from jbc_kernels._haralick import GLCM_FEATURE_NAMES, glcm_features
from jbc_kernels._modwt import imodwt, imodwt2, modwt, modwt2
from jbc_kernels._moments import BAND_STATISTIC_NAMES, band_statistics
from jbc_kernels._morphology import (
    black_tophat,
    closing,
    dilation,
    disc,
    erosion,
    hat_contrast,
    opening,
    white_tophat,
)
from jbc_kernels._shearlet import (
    inverse_shearlet,
    shearlet,
    shearlet_band_names,
    shearlet_statistics,
)

__all__ = [
    "BAND_STATISTIC_NAMES",
    "GLCM_FEATURE_NAMES",
    "MODES",
    "Coefficients",
    "band_statistics",
    "black_tophat",
    "box_hessian",
    "box_sums",
    "closing",
    "curvelet",
    "curvelet_band_names",
    "curvelet_statistics",
    "dilation",
    "disc",
    "dwt",
    "dwt2",
    "dwtn",
    "erosion",
    "glcm",
    "glcm3",
    "glcm_features",
    "haar_responses",
    "hat_contrast",
    "hessian_response",
    "idwt",
    "idwt2",
    "idwtn",
    "imodwt",
    "imodwt2",
    "integral_image",
    "inverse_curvelet",
    "inverse_shearlet",
    "median_filter",
    "modwt",
    "modwt2",
    "opening",
    "quantise",
    "shearlet",
    "shearlet_band_names",
    "shearlet_statistics",
    "wavedec",
    "wavedec2",
    "wavedecn",
    "waverec",
    "waverec2",
    "waverecn",
    "white_tophat",
    "wiener_filter",
    "wienmed",
]
