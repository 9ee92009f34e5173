"""Infer the malignant classes of runs in formats 1 and 2, which stored no such list.

The result determines how such a run's class probabilities are combined. These rules are therefore
frozen, including known defects, and must not follow changes to `jbc.data.class_semantics`.
"""

import re
from collections.abc import Collection

_HEALTHY, _BENIGN, _DISEASED, _MALIGNANT = "healthy", "benign", "diseased", "malignant"
# The regular expression of each category. A class name gets the first category that matches.
_PATTERNS = {
    _BENIGN: r"benign\w*|(fibro)?adenomas?|adenosis|cysts?|^phyllodes tumor$",
    _MALIGNANT: r"invasive|infiltrating|idc|ilc|ic"
    r"|malign\w*|cancer\w*|\w*(carcinoma|sarcoma)s?|in ?situ|dcis|metasta\w+",
    _HEALTHY: r"normals?(?! like)|healthy|controls?",
    _DISEASED: r"tumou?r\w*|abnormal|unhealthy|sick|diseased?|lesions?|pos(itive)?|yes|true",
}
_NEGATION = re.compile(
    r"(?:no[nt]?|without|negative for) (.+)|(?:no[nt]?)(?!rmal)(.{3,})"
    r"|(?:(.+) )?(?:free|neg|negative|absent|no|false)"
)
# Each set of coded class names, with the code that means malignant, or None if that is ambiguous.
_CODE_SETS = [
    ({"n", "b", "m"}, "m"),
    ({"2", "4"}, "4"),
    *((codes, None) for codes in ({"0", "1"}, {"-1", "1"}, {"n", "y"}, {"n", "p"}, {"f", "t"})),
]


def find_legacy_malignant_classes(names: Collection[str]) -> tuple[str, ...]:
    """Return the class `names` that denote malignancy.

    Return () if any name cannot be categorised as malignant, benign or healthy.
    """
    words = {name: _split_words(name) for name in names}
    texts = {name: " ".join(filter(str.isalpha, words[name])) for name in names}
    if len(names) > 1:
        shared_words = set.intersection(*map(set, words.values()))
        distinct_texts = {
            name: " ".join(word for word in words[name] if word not in shared_words)
            for name in names
        }
        for keys in (texts, distinct_texts):
            for codes, malignant_code in _CODE_SETS:
                if len(codes.intersection(keys.values())) == len(names):
                    return tuple(name for name in names if keys[name] == malignant_code)
    categories = {name: _classify_name(text, texts.values()) for name, text in texts.items()}
    if {None, _DISEASED}.intersection(categories.values()):
        return ()
    return tuple(name for name in names if categories[name] == _MALIGNANT)


def _split_words(name: str) -> list[str]:
    """Split a class `name` into lower-case words, and spell out a trailing + or - sign."""
    name = re.sub(r"\(?[-−–]\)?$", " negative", name.strip())
    name = re.sub(r"\(?\+\)?$", " positive", name)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"^-\d+|\d+|[^\W\d_]+", name.casefold())


def _classify_name(text: str, all_texts: Collection[str]) -> str | None:
    """Return the category of the normalised class name `text`, or None if unrecognised.

    `all_texts` contains the names of all classes. A negated name, such as "no X", is diseased if
    "X" is healthy or benign, and healthy if "X" has another category or is another class.
    """
    negation = _NEGATION.fullmatch(text)
    if not negation:
        return _match_category(text)
    negated_text = "".join(filter(None, negation.groups()))
    if negated_text.startswith("invasive"):
        return None
    category = _match_category(negated_text)
    if category in (_HEALTHY, _BENIGN):
        return _DISEASED
    has_opposite = negated_text in all_texts or f"{negated_text} positive" in all_texts
    return _HEALTHY if category or has_opposite or negated_text in ("", "finding") else None


def _match_category(text: str) -> str | None:
    """Return the first category whose pattern occurs in `text` as a whole word."""
    for category, pattern in _PATTERNS.items():
        if re.search(rf"\b({pattern})\b", text):
            return category
    return None
