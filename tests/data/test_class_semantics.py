import pytest

from jbc.data.class_semantics import find_diseased_classes, find_malignant_classes
from jbc.runs.migrations.legacy_classes import find_legacy_malignant_classes


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("node_negative", "node_positive"),
        ("benign", "nodal metastasis"),
        ("normal", "notch"),
        ("normal", "nonspecific"),
        ("benign", "no special type carcinoma"),
        ("benign", "carcinoma, not otherwise specified"),
        ("benign", "noninvasive carcinoma"),
        ("benign", "non-mass malignant"),
        ("benign", "node-negative cancer"),
        ("benign", "cancer, triple negative"),
        ("noninvasive", "invasive"),
        ("ER-", "ER+"),
        ("ERneg", "ERpos"),
        ("ER-ve", "ER+ve"),
        ("ER+/HER2-", "ER+/HER2+"),
        ("non triple negative", "triple negative"),
        ("no-recurrence-events", "recurrence-events"),
        ("cancerfree", "cancer"),
        ("notumor", "tumor"),
        ("tumor not detected", "tumor"),
        ("no evidence of malignancy", "carcinoma"),
        ("negative for malignancy", "positive for malignancy"),
        ("normal adjacent to cancer", "tumor"),
        ("Neg_Cancer", "Pos_Cancer"),
        ("normal", "not normal"),
        ("benign_true", "benign_false"),
        ("DCIS", "DCIS with microinvasion"),
    ],
)
def test_find_diseased_classes_is_independent_of_order(negative, positive):
    assert find_diseased_classes([negative, positive]) == [positive]
    assert find_diseased_classes([positive, negative]) == [positive]


@pytest.mark.parametrize(
    "names",
    [
        ("benign", "nodule"),
        ("benign", "NOS"),
        ("benign", "noninvasive"),
        ("benign", "non-metastatic"),
        ("benign", "carcinoma negative nodes"),
        ("cyst", "no cyst"),
        ("pCR", "non-pCR"),
        ("triple negative", "HER2 positive"),
        ("ER+/HER2-", "ER-/HER2+"),
        ("cancer", "never had cancer"),
    ],
)
def test_find_diseased_classes_returns_nothing_for_ambiguous_names(names):
    assert find_diseased_classes(names) == []


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("benign without callback", "benign, no atypia", "malignant"), ("malignant",)),
        (("non-malignant tumor", "malignant tumor"), ("malignant tumor",)),
        (("no cancer", "nodal metastasis", "invasive"), ("nodal metastasis", "invasive")),
        (("benign", "non-metastatic", "metastatic"), ()),
    ],
)
def test_find_malignant_classes_requires_diagnosis_for_every_class(names, expected):
    assert find_malignant_classes(names) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("nodal metastasis", "DCIS", "invasive"), ("DCIS", "invasive")),
        (("cancerfree", "cancer"), ("cancerfree", "cancer")),
        (("B", "M"), ("M",)),
        (("0", "1"), ()),
    ],
)
def test_find_legacy_malignant_classes_reproduces_earlier_release(names, expected):
    assert find_legacy_malignant_classes(names) == expected
