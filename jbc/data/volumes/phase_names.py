"""Parse the dynamic contrast-enhanced (DCE) phase from a series description or a file name."""

import re
from typing import NamedTuple

_START, _END = r"(?<![a-z])", r"(?![a-z])"
_VISIT_WORDS = r"treat|therap|tx|nac|chemo|op|surg|biops|menop|visit|baseline|follow"
_PHASE_MARKER = re.compile(
    rf"{_START}(?:(?:pre|post)(?![\W_]?(?:{_VISIT_WORDS}))(?:[\W_]?(?:contrast|con|gad|gd|c){_END})?"
    r"|phase|ph|pass?|acq|aqc|dyn(?:amic)?|dce|multiphase|(?:non?[\W_]?)?contrast|native"
    rf"|early|peak|late|delay(?:ed)?){_END}(?:[\W_]?\d\d?(?![a-z\d]))?"
    rf"|(?<![a-z\d])(?:\d\d?(?:st|nd|rd|th)|first|second|third|fourth|fifth){_END}"
    rf"|\+ ?c{_END}|(?<=t1)[\W_]?(?:ce?|gd){_END}"
)
_PRE_CONTRAST = re.compile(rf"{_START}(pre(contrast|con|gad|gd|c)?|native){_END}")
_NUMBERED_PHASE = re.compile(rf"{_START}(phase|ph|pass){_END}")
_DYNAMIC = re.compile(rf"{_START}(dce|dyn(amic)?){_END}")
_T2 = re.compile(rf"{_START}t2(?!\d)")
_OTHER_SEQUENCE = re.compile(
    rf"{_START}(dwi|dti|diff(usion)?|adc|b(?:val)?\d{{3,4}}|stir|tirm|flair|sub(tr[a-z]*|s)?|mip"
    rf"|ser|pe|map|wash[\W_]?(in|out)|ct|pet){_END}"
)
_MASK = re.compile(
    rf"{_START}(masks?|seg(mentation)?s?|labels?|annotations?|roi|gt|tumou?r|lesion){_END}"
)
_BIDS_SUBJECT = re.compile(r"^sub[-_]?(?=\d+[\W_]+[a-z\d])")
_VISIT = re.compile(rf"{_START}({_VISIT_WORDS}|ses|time|tp|month|week|year|t\d|v\d)|\d{{4}}-?\d\d")
_TOKEN = re.compile(r"[a-z]+\d*[a-z]?|\d+d?|[^\W_]+")
_GENERIC_TOKENS = frozenset(["t1", "t1w", "ax", "axial", "tra", "3d", "mr", "mri"])
# A number after one of these words does not identify a subject.
_GROUP_NUMBER = re.compile(
    rf"{_START}(site|cent(er|re)|hospital|scanner|vendor|fold|split|batch|part|group|cohort|class"
    r"|label|grade|stage|type|bi-?rads|pcr|her|ki|(data)?set|task|train|val|test|data|scans|images"
    rf"|run|version|ispy|t)[\W_]?\d+|(?<!\d)(3d|(?<![a-z][\W_])(19|20)\d\d(?!\d))|^\d$"
)
_INDEXED_NAME = re.compile(r"(?:(?P<prefix>.*)[-_. ])?(?P<index>\d{1,3}|0\d{3})")
_INDEX_PREFIX = re.compile(rf"(^|\d|{_START}(img|image|mri?|vol(ume)?|frame|channel|t1w))$")
_CASE_NUMBER_DIGITS, _CHANNEL_DIGITS = 3, 4


class PhaseName(NamedTuple):
    """A series description or file name, split into DCE phase markers and other tokens."""

    tokens: tuple[str, ...]
    """The words and numbers that remain without the phase markers."""
    has_marker: bool
    is_pre_contrast: bool
    is_numbered_phase: bool
    """Whether the name contains "phase", "ph" or "pass", which never denote patients or visits."""

    @property
    def series_key(self) -> tuple[str, ...]:
        """The tokens that distinguish DCE series, such as an id, a visit or a laterality."""
        return tuple(token for token in self.tokens if token not in _GENERIC_TOKENS)


def parse_phase_name(name: str) -> PhaseName:
    """Return `name` as a `PhaseName`, recognizing markers like `pre`, `post1`, `ph2` and `+C`."""
    text = _normalize_name(name)
    remainder, marker_count = _PHASE_MARKER.subn(" ", text)
    return PhaseName(
        tuple(_TOKEN.findall(remainder)),
        marker_count > 0,
        bool(_PRE_CONTRAST.search(text)),
        bool(_NUMBERED_PHASE.search(text)),
    )


def parse_phase_index(name: str) -> tuple[str, int] | None:
    """Return the prefix and phase index of a `name` such as `P12_0001` or `P12_2`, or else None."""
    match = _INDEXED_NAME.fullmatch(_normalize_name(name))
    if not match:
        return None
    prefix, digits = match["prefix"] or "", match["index"]
    if not prefix and len(digits) == _CASE_NUMBER_DIGITS:
        return None
    # nnU-Net's channel suffix follows any name. A shorter number may count visits or lesions.
    if len(digits) == _CHANNEL_DIGITS or _INDEX_PREFIX.search(prefix):
        return prefix, int(digits)
    return None


def is_other_sequence(name: str) -> bool:
    """Return whether `name` denotes T2, diffusion, a subtraction or a derived map."""
    text = _BIDS_SUBJECT.sub("", _normalize_name(name))
    # In a name that contains "DCE", T2 denotes the third visit of a clinical trial such as I-SPY 2.
    return bool(_OTHER_SEQUENCE.search(text) or (_T2.search(text) and not _DYNAMIC.search(text)))


def is_mask_name(name: str) -> bool:
    """Return whether `name` may denote a mask. A crop of a lesion may have such a name too."""
    return bool(_MASK.search(_normalize_name(name)))


def is_visit_name(name: str) -> bool:
    """Return whether `name` denotes a visit, by a word such as `baseline` or by a date."""
    return bool(_VISIT.search(_normalize_name(name)))


def has_subject_id(name: str) -> bool:
    """Return whether `name` contains a number that does not denote a site, class or other group."""
    return any(map(str.isdigit, _GROUP_NUMBER.sub(" ", _normalize_name(name))))


def _normalize_name(name: str) -> str:
    """Return `name` case-folded, with spaces between camel-case words."""
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).casefold().strip()
