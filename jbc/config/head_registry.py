"""The registry of classification heads, whose names are the values of `classifier.kind`."""

from typing import Any

HEADS: dict[str, Any] = {
    "network": "jbc.classifiers.network_heads:NetworkHead",
    "mlp": "jbc.classifiers.network_heads:MlpHead",
    "wavelet": "jbc.classifiers.wavelet:WAVELET",
    "boosted": "jbc.classifiers.trees:BOOSTED",
    "tree": "jbc.classifiers.trees:TREE",
    "knn": "jbc.classifiers.baselines:KNN",
    "svm": "jbc.classifiers.baselines:SVM",
    "naive-bayes": "jbc.classifiers.baselines:NAIVE_BAYES",
    "lda": "jbc.classifiers.baselines:LDA",
    "logistic": "jbc.classifiers.baselines:LOGISTIC",
}
"""Maps each name to a `Head` subclass, an `EstimatorSpec`, or the import path of either.

An import path is resolved when the head is built, so validating a config imports no head. Some
heads depend on scikit-learn, which takes a second to import.
"""
