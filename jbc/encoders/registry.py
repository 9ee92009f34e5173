"""The registry of encoders, and the construction of a model's `Extractor` from its options."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from jbc.config.encoding import EncoderOptions
from jbc.config.trunk_set import TrunkSet
from jbc.encoders.appearance import AppearanceEncoder
from jbc.encoders.base import Encoder
from jbc.encoders.content import ContentGeometry
from jbc.encoders.extractor import Extractor
from jbc.encoders.feature_keys import format_view_name
from jbc.encoders.features import NamedFeatures
from jbc.encoders.glcm import UnresizedGlcm
from jbc.encoders.pixels import PreparedPixels
from jbc.encoders.robust import (
    RESTAINED_NAME,
    ROBUST_NAME,
    NucleiTileSampler,
    RestainedEncoder,
    RobustEncoder,
    format_numbered_name,
)
from jbc.encoders.thumbnails import Thumbnails
from jbc.encoders.tiler import Tiler
from jbc.encoders.tokens import build_token_encoder
from jbc.encoders.trunk_encoder import TrunkEncoder
from jbc.encoders.trunks import build_robust_encoder, build_trunk_encoder
from jbc.errors import InputError
from jbc.features import feature_names
from jbc.nn.trunks import LoadedTrunk

NamedEncoders = list[tuple[str, Encoder]]


def _build_feature_encoders(options: EncoderOptions) -> list[Encoder]:
    """Return one encoder per group of consecutive feature families, preserving the column order."""

    def get_encoder_class(family: str) -> type[NamedFeatures | UnresizedGlcm]:
        is_unresized = family == "glcm" and options.glcm_before_resizing
        return UnresizedGlcm if is_unresized else NamedFeatures

    encoders: list[Encoder] = []
    for encoder_class, families in groupby(options.features.families, get_encoder_class):
        feature_options = options.features.model_copy(update={"families": tuple(families)})
        encoders.append(encoder_class(options.preprocess, feature_options))
    return encoders


def _build_thumbnail_encoders(options: EncoderOptions) -> list[Encoder]:
    return [Thumbnails(options.preprocess)] if options.reduction.eigen_images else []


def _build_pixel_encoders(options: EncoderOptions) -> list[Encoder]:
    network = options.network
    return [PreparedPixels(options.preprocess, network.side)] if network.fine_tunes else []


ENCODERS: dict[str, Callable[[EncoderOptions], Sequence[Encoder]]] = {
    "features": _build_feature_encoders,
    "thumbnails": _build_thumbnail_encoders,
    "pixels": _build_pixel_encoders,
    "appearance": lambda _: [AppearanceEncoder()],
}
"""The factory functions of the encoders that have no trunk, by encoder name.

A factory may return no encoders.
"""


def build_extractor(
    options: EncoderOptions, trunks: Sequence[LoadedTrunk] = (), learns_masks: bool = False
) -> Extractor:
    """Build the extractor with every encoder that `options` require.

    `trunks` are in `TrunkSet.stored_order`. `learns_masks` adds the encoder of the token grids
    that a segmentation network reads.
    """
    trunk_set = TrunkSet.from_stored_order(trunks, len(options.robust.all_views))
    encoders = _build_view_encoders(options, trunk_set.views)
    for name, build_encoders in ENCODERS.items():
        encoders += [(name, encoder) for encoder in build_encoders(options)]
    encoders += _build_robust_encoders(options, trunk_set.robust, learns_masks)
    if all(isinstance(encoder, AppearanceEncoder) for _, encoder in encoders):
        raise InputError(
            "The model has no input features: network.trunk is none and features.families is "
            "empty. Set network.trunk or features.families.",
            code="no_input_features",
        )
    return Extractor(
        encoders,
        options.input_size,
        options.preprocess.keep_aspect,
        build_tiler(options) if options.tiles.on else None,
        options.preprocess.remove_borders,
    )


def build_tiler(options: EncoderOptions) -> Tiler:
    """Build the tiler for `options`, whose `[tiles]` table must be resolved."""
    return Tiler(
        options.tiles, options.default_mpp, options.robust.mpp, options.preprocess.remove_borders
    )


def enable_grid_outputs(extractor: Extractor) -> Extractor:
    """Return `extractor` with the additional outputs that heatmaps require.

    These are the unpooled feature maps of every frozen trunk, and the content geometry.
    """

    def enable_grids(encoder: Encoder) -> Encoder:
        if isinstance(encoder, RobustEncoder):
            return replace(encoder, trunk_encoder=replace(encoder.trunk_encoder, keeps_grids=True))
        if isinstance(encoder, TrunkEncoder):
            return replace(encoder, keeps_grids=True)
        return encoder

    encoders = [(name, enable_grids(encoder)) for name, encoder in extractor.encoders]
    return replace(extractor, encoders=[*encoders, ("content", ContentGeometry())])


def get_feature_columns(options: EncoderOptions) -> tuple[str, ...]:
    """Return the column names of the handcrafted features."""
    try:
        return feature_names(options.input_size, options.features)
    except ValueError as error:
        raise InputError(
            f"{error} Change preprocess.size or features.families.",
            code="features_incompatible_with_size",
        ) from None


def _build_view_encoders(options: EncoderOptions, trunks: Sequence[LoadedTrunk]) -> NamedEncoders:
    """Build one encoder for each frozen trunk. A fine-tuned trunk is part of the head instead."""
    frozen_views = list(zip(options.views, trunks, strict=False))
    if options.network.fine_tunes:
        frozen_views = frozen_views[1:]
    return [
        (format_view_name(index), build_trunk_encoder(view, trunk, options.preprocess))
        for index, (view, trunk) in enumerate(frozen_views)
    ]


def _build_robust_encoders(
    options: EncoderOptions, trunks: Sequence[LoadedTrunk], learns_masks: bool
) -> NamedEncoders:
    """Return the named encoders that run the robust branch's `trunks`."""
    encoders: NamedEncoders = []
    for index, (view, trunk) in enumerate(zip(options.robust.all_views, trunks, strict=True)):
        robust = build_robust_encoder(options, trunk, view)
        encoders.append((format_numbered_name(ROBUST_NAME, index), robust))
        if learns_masks and index == 0:
            encoders.append(("tokens", build_token_encoder(options, trunk)))
        if options.robust.directions and isinstance(robust.sampler, NucleiTileSampler):
            restained = RestainedEncoder(robust.trunk_encoder, robust.sampler)
            encoders.append((format_numbered_name(RESTAINED_NAME, index), restained))
    return encoders
