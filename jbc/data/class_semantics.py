"""Infer a `Diagnosis` from each class name, in order to select the positive class.

Diagnostic terms match whole words only. No diagnosis is inferred for a name with an ambiguous
negation or conflicting terms, in which case the user must specify the positive class.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from enum import IntEnum


class Diagnosis(IntEnum):
    """A diagnostic category, in increasing order of severity."""

    HEALTHY = 0
    BENIGN = 1
    DISEASED = 2
    """An abnormality that is not specified as benign or malignant."""
    MALIGNANT = 3
    INVASIVE = 4


_TERMS = {
    Diagnosis.HEALTHY: r"normals?|healthy|controls?",
    # BreaKHis's phyllodes tumors are benign.
    Diagnosis.BENIGN: r"benign\w*|(?:fibro)?adenomas?|adenosis|cysts?|^phyllodes tumor$",
    Diagnosis.DISEASED: r"tumou?r\w*|abnormal\w*|unhealthy|sick|diseased?|lesions?",
    Diagnosis.MALIGNANT: r"malign\w*|cancer\w*|\w*(?:carcinoma|sarcoma)s?|in ?situ|dcis"
    r"|(?:micro|macro)?metasta\w+",
    Diagnosis.INVASIVE: r"(?:micro)?invasi(?:ve|on)|infiltrating|idc|ilc|ic",
}
_TERM = rf"\b(?:{'|'.join(_TERMS.values())}|findings?)\b"
_SUBTYPE = r"idc|ilc|dcis"
# Matches specific malignant diagnoses. A case that lacks such a diagnosis may still be malignant.
_SPECIFIC_TERM = re.compile(rf"\b({_TERMS[Diagnosis.INVASIVE]}|dcis|in ?situ|\w*metasta\w+)\b")
_AFFIRMATION = r"pos|positive|yes|true|present"
_NEGATION = r"no|non|not|without|neg|negative|free|absent|absence|false|none"
_FILLER = r"of|for|from|any|evidence|signs?|residual|breast|cells?|tissue|status|detected|found"
_NEGATED_TERMS = re.compile(
    rf"\bnon {_TERM}"
    rf"|\b(?:no|not|without|negative for|free|absence)(?:(?: (?:{_FILLER}))* {_TERM})+"
    rf"|(?:{_TERM} (?:(?:{_FILLER}) )*)+"
    r"(?:free|neg|negative|absent|no|none|false|not (?:detected|found|present))"
    r"(?: tissue| images?| cases?| patients?)?$"
)
# Matches the negation of a word that is not a diagnosis, as in "non mass", "without callback" and
# "node negative cancer".
_NEGATED_QUALIFIER = re.compile(
    rf"\bnon \w+|(?<=\w) (?:without|no(?! (?:{_FILLER})\b)) .+"
    rf"|(?<=\w) (?:neg|negative)(?= (?:breast )?{_TERM})"
)
_IDIOMS = {
    r"\btriple ?neg(ative)?\b": "tnbc",
    r"\b(no (special|specific) type|not otherwise specified)\b": "nos",
    r"\bw o\b": "without",
    r"\b(ruled out|excluded)$": "none",
}
# Matches words that change the meaning of a diagnostic term, as in "tumor adjacent", "pre
# malignant" and "normal like".
_MODIFIER = re.compile(r"\b(adjacent|pre|peri|para|like|mimic\w*|unlikely)\b")
# Matches favourable outcomes, such as "responder". By convention "responder" would be the positive
# class, but "non-responder" is the more diseased class, so neither is selected automatically.
_FAVORABLE_OUTCOME = re.compile(
    r"\b(p ?cr|respon\w+|surviv\w+|alive|cured?|remission|clear|ok|good|unremarkable)\b"
)
# A code is interpreted only if all class names are keys of the same mapping, because M may also
# mean male, and 1 may be the first of three classes.
_CODES = [
    {"n": Diagnosis.HEALTHY, "b": Diagnosis.BENIGN, "m": Diagnosis.MALIGNANT},
    # The original Wisconsin table codes benign as 2 and malignant as 4.
    {"2": Diagnosis.BENIGN, "4": Diagnosis.MALIGNANT},
    *(
        {no: Diagnosis.HEALTHY, yes: Diagnosis.DISEASED}
        for no, yes in [("0", "1"), ("-1", "1"), ("n", "y"), ("n", "p"), ("f", "t")]
    ),
]


def split_words(name: str) -> list[str]:
    """Split `name` into case-folded words and numbers.

    A trailing sign, as in `IDC(-)` or `ER+`, becomes the word "negative" or "positive".
    """
    name = re.sub(r"\(?\+\)?$", " positive", re.sub(r"\(?[-−–]\)?$", " negative", name.strip()))
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"^-\d+|\d+|[^\W\d_]+", spaced.casefold())


def infer_diagnoses(names: Collection[str]) -> dict[str, Diagnosis]:
    """Map class `names` to `Diagnosis` values, omitting unrecognised names."""
    texts = _normalize_names(names)
    if code_diagnoses := _match_codes(texts):
        return code_diagnoses
    diagnoses = {}
    for name, text in texts.items():
        diagnosis = _classify_text(text)
        if diagnosis is not None:
            diagnoses[name] = diagnosis
    if pair := find_negation_pair(names):
        affirmed, negated = pair
        diagnoses.setdefault(affirmed, Diagnosis.DISEASED)
        if re.fullmatch(rf"({_SUBTYPE})( positive)?", texts[affirmed]):
            diagnoses.setdefault(negated, Diagnosis.HEALTHY)
    return diagnoses


def find_negation_pair(names: Collection[str]) -> tuple[str, str] | None:
    """Return (affirmed, negated) if `names` are a term and the negated term, or else None.

    Examples are ("ER+", "ER-") and ("recurrence", "no recurrence").
    """
    if len(names) != 2:
        return None
    texts = _normalize_names(names)
    first, second = names
    for affirmed, negated in ((first, second), (second, first)):
        affirmed_words, negated_words = (
            Counter(texts[name].split()) for name in (affirmed, negated)
        )
        only_affirmed = " ".join(affirmed_words - negated_words)
        only_negated = " ".join(negated_words - affirmed_words)
        if (
            (_has_word(_NEGATION, only_negated) or _has_word(_AFFIRMATION, only_affirmed))
            and _has_only_words(f"{_AFFIRMATION}|{_FILLER}", only_affirmed)
            and _has_only_words(f"{_NEGATION}|{_FILLER}", only_negated)
            and not _has_word(_NEGATION, texts[affirmed])
        ):
            return affirmed, negated
    return None


def find_diseased_classes(names: Collection[str]) -> list[str]:
    """Return the class `names` that are candidates for the positive class, or [] if ambiguous."""
    diagnoses, texts = infer_diagnoses(names), _normalize_names(names)
    pair = find_negation_pair(names)
    if pair and diagnoses[pair[0]] >= Diagnosis.DISEASED:
        return [] if _FAVORABLE_OUTCOME.search(texts[pair[0]]) else [pair[0]]
    max_severity = max(diagnoses.values(), default=None)
    if max_severity is None:
        return []
    severest_names = [name for name in diagnoses if diagnoses[name] == max_severity]
    if max_severity >= Diagnosis.MALIGNANT:
        # "Primary cancer" and "metastatic cancer" differ in something other than the diagnosis.
        shared_terms = set.intersection(*({*re.findall(_TERM, text)} for text in texts.values()))
        return [] if len(severest_names) == len(names) == 2 and shared_terms else severest_names
    undiagnosed_names = [name for name in names if name not in diagnoses]
    candidates = (
        undiagnosed_names
        if max_severity == Diagnosis.HEALTHY
        else severest_names + undiagnosed_names
    )
    if max_severity == Diagnosis.DISEASED and len(names) == 2:
        # A biomarker status such as HER2+ does not imply that the other class is less diseased.
        text = texts[severest_names[0]]
        is_marker = not re.search(_TERM, text) and not _has_only_words(_AFFIRMATION, text)
        candidates = [] if is_marker and undiagnosed_names else severest_names
    return candidates if len(candidates) == 1 else []


def find_malignant_classes(names: Collection[str]) -> tuple[str, ...]:
    """Return the malignant class `names`, or () if any name's malignancy is unknown."""
    diagnoses = infer_diagnoses(names)
    if len(diagnoses) < len(names) or Diagnosis.DISEASED in diagnoses.values():
        return ()
    return tuple(name for name in names if diagnoses[name] >= Diagnosis.MALIGNANT)


def _normalize_names(names: Collection[str]) -> dict[str, str]:
    """Map each of `names` to lower-case text in which signs and affixes are separate words."""
    words = {}
    for name in names:
        text = re.sub(r"(?<=\w)\(?(\+(?:ve\b)?)\)?(?=[\s/,;_]|$)", " positive ", name)
        text = re.sub(r"(?<=\w)\(?([-−–](?:ve\b)?)\)?(?=[\s/,;_]|$)", " negative ", text)
        words[name] = list(filter(str.isalpha, split_words(text)))
    all_words = {word for name in names for word in words[name]}
    texts = {}
    for name in names:
        text = " ".join(_split_affix(word, all_words) for word in words[name])
        for idiom, replacement in _IDIOMS.items():
            text = re.sub(idiom, replacement, text)
        texts[name] = text
    return texts


def _match_codes(texts: Mapping[str, str]) -> dict[str, Diagnosis]:
    """Return the diagnosis of each class if all class names are codes in one table of `_CODES`.

    Otherwise the result is {}. `texts` maps each class name to its normalized form.
    """
    if len(texts) < 2:
        return {}
    # Shared words are removed, so that class0 and class1 match the codes 0 and 1.
    words = {name: split_words(name) for name in texts}
    shared_words = set.intersection(*(set(name_words) for name_words in words.values()))
    distinct_texts = {
        name: " ".join(word for word in name_words if word not in shared_words)
        for name, name_words in words.items()
    }
    for keys in (texts, distinct_texts):
        for codes in _CODES:
            if len(set(keys.values()) & set(codes)) == len(texts):
                return {name: codes[key] for name, key in keys.items()}
    return {}


def _split_affix(word: str, all_words: Collection[str]) -> str:
    """Return `word` with a space between the stem and an affix such as "non", "pre" or "free".

    "noncancer" and "tumorfree" are split, but "nodal" and "notch" are not: the stem must be a
    diagnostic term, or one of `all_words`, the words of every class name.
    """
    for prefix in ("non", "not", "no", "pre"):
        stem = word.removeprefix(prefix)
        is_class_word = stem in all_words and (prefix == "non" or len(stem) > 2)
        if stem != word and (is_class_word or re.fullmatch(_TERM, stem)):
            return f"{prefix} {stem}"
    match = re.fullmatch(r"(.{2,}?)(free|less|neg|negative|pos|positive)", word)
    if match:
        stem, suffix = match.groups()
        is_shared = any(other != word and other.startswith(stem) for other in all_words)
        if is_shared or re.fullmatch(_TERM, stem):
            return f"{stem} {suffix.replace('less', 'free')}"
    return word


def _classify_text(text: str) -> Diagnosis | None:
    """Return the diagnosis that the normalized class name `text` denotes.

    The result is None if `text` has no diagnostic term, or has conflicting terms.
    """
    if _MODIFIER.search(text):
        return None
    if re.fullmatch(r"no|neg|negative|free|absent|false|not (detected|present)", text):
        return Diagnosis.HEALTHY
    negated_text = " ".join(_NEGATED_TERMS.findall(text))
    remainder = _NEGATED_QUALIFIER.sub(" ", _NEGATED_TERMS.sub("", text).strip())
    if _has_word(_NEGATION, remainder):
        return None
    affirmed, negated = _match_diagnoses(remainder), _match_diagnoses(negated_text)
    if Diagnosis.HEALTHY in affirmed:
        # "Normal tumor" and "positive control" conflict.
        is_consistent = max(affirmed) <= Diagnosis.BENIGN and not _has_word(
            "pos|positive", remainder
        )
        return max(affirmed) if is_consistent else None
    if Diagnosis.BENIGN in affirmed:
        return Diagnosis.BENIGN if max(affirmed) <= Diagnosis.DISEASED else None
    if affirmed == {Diagnosis.DISEASED} and re.search("malign|cancer", negated_text):
        return Diagnosis.BENIGN
    if affirmed:
        return max(affirmed)
    if not negated_text:
        return Diagnosis.DISEASED if _has_word("pos|positive|yes|true", remainder) else None
    if negated == {Diagnosis.HEALTHY} or (
        negated == {Diagnosis.BENIGN} and "benign" in negated_text
    ):
        return Diagnosis.DISEASED
    if negated & {Diagnosis.HEALTHY, Diagnosis.BENIGN} or _SPECIFIC_TERM.search(negated_text):
        return None
    return Diagnosis.HEALTHY


def _match_diagnoses(text: str) -> set[Diagnosis]:
    return {diagnosis for diagnosis, pattern in _TERMS.items() if _has_word(pattern, text)}


def _has_word(pattern: str, text: str) -> bool:
    return bool(re.search(rf"\b(?:{pattern})\b", text))


def _has_only_words(pattern: str, text: str) -> bool:
    return all(re.fullmatch(pattern, word) for word in text.split())
