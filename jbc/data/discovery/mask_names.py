"""Tokenise file names, and pair masks with images by path."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

Tokens = tuple[str, ...]
# nnU-Net stores the first channel of the case CASE as CASE_0000.png.
_FIRST_CHANNEL_SUFFIX = "_0000"
_TOKEN = re.compile(r"\d+|[A-Z]?[a-z]+|[^\W\d_a-z]+(?![a-z])")
_STEM_WITH_TRAILING_WORD = re.compile(r"(?P<base>.+)[_-](?P<word>[^\W\d_]+)([_-]?\d+)?")


class ParsedName(NamedTuple):
    """The tokens of a file's path."""

    path: Path
    stem: Tokens
    words: frozenset[str]
    """The alphabetic tokens of the directories and the stem, plus the suffix, such as ".png"."""


class MaskPairs(NamedTuple):
    """The assignment of mask files to images that `pair_masks` returns."""

    masks: dict[Path, list[Path]]
    """The masks of each image that has any."""
    ambiguous: list[Path]
    """The masks that match several images equally well."""


def tokenize_name(text: str) -> Tokens:
    """Return the case-folded words and numbers of `text`, also split at camel-case boundaries."""
    return tuple(token.casefold() for token in _TOKEN.findall(text))


def get_number_tokens(tokens: Tokens) -> Tokens:
    """Return the `tokens` that consist of digits."""
    return tuple(token for token in tokens if token.isdecimal())


def parse_name(path: Path, root_depth: int) -> ParsedName:
    """Return the tokens of `path`, ignoring the first `root_depth` path components."""
    stem = path.stem.removesuffix(".nii")
    tokens = tokenize_name("/".join([*path.parts[root_depth:-1], stem]))
    words = {token for token in tokens if token.isalpha()}
    if path.suffix[1:].isalpha():
        words.add(path.suffix.casefold())
    return ParsedName(path, tokenize_name(stem), frozenset(words))


def pair_masks(images: Sequence[Path], masks: Iterable[Path]) -> MaskPairs:
    """Return the pairing of `masks` with the `images` whose names differ only by a marker word.

    A marker word is a word that occurs in no image name. For example, the masks a.png, a_mask.png,
    a_gt_2.png and mask_a.png match the image a.png, and mask_7.png matches scan_7.png. Each
    directory name in the mask's path that occurs in any image's path must also occur in the path of
    the matching image.
    """
    images_by_key: defaultdict[object, set[Path]] = defaultdict(set)
    images_by_directory: defaultdict[str, set[Path]] = defaultdict(set)
    image_tokens: set[str] = set()
    for image in images:
        image_tokens.update(tokenize_name(image.stem))
        for key in _iterate_image_keys(image):
            images_by_key[key].add(image)
        for directory_name in _get_directory_names(image):
            images_by_directory[directory_name].add(image)

    masks_by_image: dict[Path, list[Path]] = {}
    ambiguous_masks = []
    for mask in sorted(masks):
        directory_names = _get_directory_names(mask)
        scopes = [
            images_by_directory[name] for name in directory_names if name in images_by_directory
        ]
        for key in _iterate_mask_keys(mask, image_tokens):
            # The smallest set goes first for speed, since all patients may use the same file name.
            image_sets = sorted([images_by_key.get(key, set()), *scopes], key=len)
            matches = set.intersection(*image_sets) - {mask}
            matches = {image for image in matches if image.parent == mask.parent} or matches
            if len(matches) == 1:
                masks_by_image.setdefault(matches.pop(), []).append(mask)
                break
            if matches:
                ambiguous_masks.append(mask)
                break
    return MaskPairs(masks_by_image, ambiguous_masks)


def _iterate_image_keys(image: Path) -> Iterator[object]:
    """Yield the lookup keys under which `image` is indexed."""
    tokens = tokenize_name(image.stem)
    yield from (image.stem, tokens, image.parent)
    for _, remaining_tokens in _iterate_word_deletions(tokens):
        yield "word_removed", remaining_tokens
    if image.stem.endswith(_FIRST_CHANNEL_SUFFIX):
        yield "channel_removed", image.stem.removesuffix(_FIRST_CHANNEL_SUFFIX)


def _iterate_mask_keys(mask: Path, image_tokens: set[str]) -> Iterator[object]:
    """Yield the lookup keys that the image of `mask` may have, in order of priority.

    `image_tokens` is the set of tokens in all image names. No such token can be a marker word.
    """
    # A stem precedes its case-folded tokens, because x.png and X.png may be different images.
    tokens = tokenize_name(mask.stem)
    yield from (mask.stem, tokens, ("channel_removed", mask.stem))
    match = _STEM_WITH_TRAILING_WORD.fullmatch(mask.stem)
    if match and match["word"].casefold() not in image_tokens:
        yield from (match["base"], tokenize_name(match["base"]))
    remainders = [
        remaining_tokens
        for word, remaining_tokens in _iterate_word_deletions(tokens)
        if word not in image_tokens
    ]
    yield from filter(None, remainders)
    for remaining_tokens in remainders:
        yield ("word_removed", remaining_tokens) if remaining_tokens else mask.parent


def _iterate_word_deletions(tokens: Tokens) -> Iterator[tuple[str, Tokens]]:
    """Yield (word, `tokens` without the word) for each alphabetic word in `tokens`."""
    for index, token in enumerate(tokens):
        if token.isalpha():
            yield token, tokens[:index] + tokens[index + 1 :]


def _get_directory_names(path: Path) -> set[str]:
    return {name.casefold() for name in path.absolute().parent.parts}
