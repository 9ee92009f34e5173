"""Read tensorflow-datasets (TFDS) datasets without TensorFlow.

TFDS is an optional dependency, so the modules of this package are imported only on demand.
"""
