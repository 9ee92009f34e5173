"""Build the encoders that run a frozen trunk."""

from dataclasses import replace

from jbc.config.encoding import EncoderOptions
from jbc.config.robust import RobustTrunkOptions
from jbc.config.trunk import TrunkOptions
from jbc.config.trunk_defaults import choose_dtype, choose_pooling, choose_trunk_input_size
from jbc.encoders.framing import Framing
from jbc.encoders.robust import NucleiTileSampler, RobustEncoder, WholeImageSampler
from jbc.encoders.trunk_encoder import TrunkEncoder
from jbc.imaging.preprocess import PreprocessOptions
from jbc.imaging.tissue import STANDARD_MPP, TILE_SIZE_PX
from jbc.nn.trunks import LoadedTrunk, VitTrunk


def build_trunk_encoder(
    options: TrunkOptions, loaded: LoadedTrunk, preprocess: PreprocessOptions
) -> TrunkEncoder:
    """Build the encoder that runs `loaded` on entire images, with defaults for unset `options`."""
    return TrunkEncoder(
        loaded,
        preprocess,
        size=choose_trunk_input_size(options, loaded.trunk, preprocess),
        stages=options.stages,
        pooling=choose_pooling(options, loaded, in_colour=True),
        flips=options.flips or 1,
        dtype=choose_dtype(options.dtype, loaded.trunk),
    )


def build_robust_encoder(
    options: EncoderOptions, loaded: LoadedTrunk, view: RobustTrunkOptions
) -> RobustEncoder:
    """Build the robust encoder for `view`, which is `[robust]` or one of `[[robust.views]]`."""
    encoder = build_trunk_encoder(view.trunk_options, loaded, options.preprocess)
    trunk = loaded.trunk
    if isinstance(trunk, VitTrunk) and "token" not in encoder.pooling:
        # Only the class token depends on the blocks after the last pooled block.
        truncated_trunk = replace(trunk, depth=trunk.grid_blocks[-1])
        encoder = replace(encoder, trunk=replace(loaded, trunk=truncated_trunk))
    # Without preprocess.size in the cache key, models of every input size share the cache.
    encoder = replace(encoder, prepare=encoder.prepare.model_copy(update={"size": ()}))
    if options.robust.view != "tissue":
        framing = Framing(encoder.size, options.preprocess.keep_aspect)
        return RobustEncoder(encoder, WholeImageSampler(framing))
    tile_px = options.robust.tile or TILE_SIZE_PX
    sampler = NucleiTileSampler(
        mpp=view.mpp,
        size_px=tile_px,
        cover=view.cover,
        max_tiles=view.tiles,
        default_mpp=options.default_mpp,
        reference_mpp=options.robust.usual_mpp or STANDARD_MPP,
    )
    return RobustEncoder(replace(encoder, size=(tile_px, tile_px)), sampler)
