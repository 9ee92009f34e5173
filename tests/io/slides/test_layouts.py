"""Read planar and multi-scene OME-TIFF slides, and slides that are one JPEG file."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from jbc.config.tiles import TileOptions
from jbc.data.dataset import DataOptions
from jbc.data.load import load_dataset
from jbc.encoders.tiler import Tiler
from jbc.io.frames import Frame
from jbc.io.images import open_image
from jbc.io.slides import DamagedRegionError, jpeg, open_slide, pyramid
from jbc.io.tiling import open_overview, open_pyramid
from tests.assertions import raises_input_error
from tests.slide_files import create_tissue_image, write_tiff_slide

pytest.importorskip("openslide")

TILER = Tiler(TileOptions(kind="tissue", mpp=1, side=112))
TISSUE_BOX = 448, 224, 1120, 672
TILE_CORNERS = {(x, y) for x in (448, 672, 896) for y in (224, 448)}


@pytest.fixture(scope="module")
def scene():
    return create_tissue_image(2304, 2048, [TISSUE_BOX])


@pytest.fixture
def low_jpeg_limit(monkeypatch):
    monkeypatch.setattr(jpeg, "MAX_PIXELS", 2048**2)


def write_ome_image(writer, image, layout="interleaved", mpp=0.5, name="", factors=(1, 4)):
    metadata = {"axes": {"interleaved": "YXS", "planar": "SYX", "channels": "CYX"}[layout]}
    metadata |= {"PhysicalSizeX": mpp} if mpp else {}
    metadata |= {"Name": name} if name else {}
    for factor in factors:
        pixels = np.asarray(image.reduce(factor))
        writer.write(
            pixels if layout == "interleaved" else np.moveaxis(pixels, -1, 0),
            photometric="minisblack" if layout == "channels" else "rgb",
            planarconfig="separate" if layout == "planar" else None,
            tile=(256, 256),
            subifds=len(factors) - 1 if factor == 1 else None,
            subfiletype=int(factor > 1),
            metadata=metadata,
        )


def read_tiles(source):
    with TILER.open(source) as tiling:
        return {tuple(box): tiling.read(box, 112) for box in tiling.boxes.tolist()}


def assert_tiles_match(tiles, image):
    assert tiles
    for box, pixels in tiles.items():
        expected = image.resize((112, 112), Image.Resampling.BICUBIC, box)
        assert np.abs(pixels - np.asarray(expected, float)).mean() < 2


@pytest.mark.parametrize("layout", ["interleaved", "planar", "channels"])
def test_open_slide_reads_each_level_of_each_layout(scene, tmp_path, layout):
    with tifffile.TiffWriter(path := tmp_path / "slide.ome.tif") as writer:
        write_ome_image(writer, scene, layout)
    with open_slide(path) as slide:
        assert (slide.downsamples, slide.mpp) == ([1, 4], 0.5)
        np.testing.assert_array_equal(slide.read(0, 0, 0, *scene.size), scene)
        np.testing.assert_array_equal(slide.read(1, 0, 0, 576, 512), scene.reduce(4))


@pytest.mark.parametrize(
    ("layout", "second_size", "second_mpp", "factors"),
    [
        ("interleaved", (2304, 2048), 0.5, (1, 4)),
        ("planar", (1152, 1024), 0.5, (1,)),
        ("channels", (1280, 768), 1.0, (1, 4)),
    ],
)
def test_tiler_reads_all_scenes_and_no_photograph(
    scene, tmp_path, layout, second_size, second_mpp, factors
):
    second_scene = create_tissue_image(*second_size, [TISSUE_BOX], seed=1)
    photograph = Image.new("RGB", (512, 512), (0, 255, 0))
    with tifffile.TiffWriter(path := tmp_path / "slide.ome.tif") as writer:
        write_ome_image(writer, photograph, mpp=20)
        write_ome_image(writer, scene, layout, factors=factors)
        write_ome_image(writer, photograph, name="label image")
        write_ome_image(writer, second_scene, layout, second_mpp, factors=factors)
        write_ome_image(writer, photograph, mpp=0)
    width, height = (round(size * second_mpp / 0.5) for size in second_size)
    expected = Image.new("RGB", (3072 + width, 2048), "white")
    expected.paste(scene)
    expected.paste(second_scene.resize((width, height), Image.Resampling.BICUBIC), (3072, 0))
    overview, tiles = open_overview(path), read_tiles(path)
    assert overview.box == (0, 0, *expected.size)
    assert np.asarray(overview.image)[..., 0].min() > 100
    assert {box[:2] for box in tiles if box[0] < 3072} == TILE_CORNERS
    assert sum(box[0] >= 3072 for box in tiles) >= len(TILE_CORNERS)
    assert_tiles_match(tiles, expected)
    with raises_input_error("slide_requires_tiling"):
        open_image(path)


@pytest.mark.parametrize(("mpp", "name"), [(1.0, ""), (0, ""), (0.5, "slide.czi #2")])
def test_open_slide_uses_reduced_ome_image_as_level(scene, tmp_path, mpp, name):
    with tifffile.TiffWriter(path := tmp_path / "slide.ome.tif") as writer:
        write_ome_image(writer, scene, factors=(1,))
        write_ome_image(writer, scene.reduce(2), mpp=mpp, name=name, factors=(1,))
    with open_slide(path) as slide:
        assert (slide.size, slide.downsamples) == (scene.size, [1, 2])


def test_read_raises_damaged_for_partly_zeroed_jpeg_tile(scene, tmp_path):
    path = write_tiff_slide(tmp_path / "slide.tif", scene, mpp=0.5)
    with tifffile.TiffFile(path) as tiff:
        offset = tiff.pages.first.dataoffsets[11] + tiff.pages.first.databytecounts[11] // 2
    with path.open("r+b") as stream:
        stream.seek(offset)
        stream.write(bytes(512))
    with open_slide(path) as slide:
        slide.read(0, 768, 256, 256, 256)
        with pytest.raises(DamagedRegionError):
            slide.read(0, 512, 256, 256, 256)


@pytest.mark.parametrize(
    ("mode", "orientation", "progressive"),
    [("RGB", 1, False), ("RGB", 6, True), ("CMYK", 1, False)],
)
def test_tiler_reads_jpeg_slide_at_full_size_coordinates(
    scene, tmp_path, low_jpeg_limit, mode, orientation, progressive
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / "slide.jpg"
    stored = scene.crop((0, 0, 2301, 2048)).convert(mode)
    stored.save(path, quality=95, exif=exif, progressive=progressive)
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image).convert("RGB")
    assert open_overview(path).box == (0, 0, *expected.size)
    for file in (path, path.read_bytes()):
        assert_tiles_match(read_tiles(Frame(file, mpp=0.5)), expected)


def test_open_pyramid_reads_jpeg_header_beyond_pillow_limit(tmp_path):
    Image.new("RGB", (0x123, 0x145)).save(path := tmp_path / "slide.jpg", dpi=(50_800, 50_800))
    path.write_bytes(path.read_bytes().replace(b"\x01\x45\x01\x23", b"\x75\x30\x9c\x40"))
    with open_pyramid(path) as slide:
        assert (slide.size, slide.mpp, slide.min_downsample) == ((40_000, 30_000), 0.5, 2)


def test_jpeg_slide_errors_name_the_option(scene, tmp_path, low_jpeg_limit, monkeypatch):
    scene.save(path := tmp_path / "slide.jpg")
    manifest = pd.DataFrame({"path": [str(path)], "label": "benign"})
    monkeypatch.setattr(jpeg, "MAX_DECODED_PIXELS", 1200**2)
    monkeypatch.setattr(pyramid, "_OVERVIEW_PIXELS", 512**2)
    assert load_dataset(manifest, DataOptions(mpp=0.5), require_labels=False).slide_mpps == (0.5,)
    assert {box[:2] for box in read_tiles(Frame(path, mpp=0.5))} == TILE_CORNERS
    with raises_input_error("unreadable_files", "--mpp"):
        load_dataset(manifest, DataOptions(), require_labels=False)
    with raises_input_error("unreadable_files", "--set tiles.mpp=2"):
        load_dataset(manifest, DataOptions(mpp=1), require_labels=False)
    with raises_input_error("slide_requires_tiling", "tiles.kind=tissue", "--mpp"):
        open_image(path)
    path.write_bytes(path.read_bytes()[:50_000] + b"\xff\xd9")
    with raises_input_error("corrupt_image"):
        open_overview(path)
