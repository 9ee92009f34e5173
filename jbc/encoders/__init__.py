"""Stateless feature extraction from images to named arrays, with one module per encoder."""

from jbc.encoders.base import VECTOR, Encoder
from jbc.encoders.batch import ImageBatch
from jbc.encoders.extractor import Extractor

__all__ = ["VECTOR", "Encoder", "Extractor", "ImageBatch"]
