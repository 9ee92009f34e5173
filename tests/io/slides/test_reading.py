import shutil
import sys
import time

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

from jbc.config.tiles import TileOptions
from jbc.data.dataset import DataOptions
from jbc.data.discovery import scan_directory
from jbc.data.load import load_dataset, read_source, scan_cases
from jbc.encoders.tiler import Tiler
from jbc.errors import InputError
from jbc.io.frames import Frame
from jbc.io.images import open_image
from jbc.io.slides import FlatImage, is_whole_slide, open_slide, pyramid
from jbc.io.slides.fingerprints import compute_slide_fingerprint
from jbc.io.tiling import TilingRequirements, open_overview
from tests.assertions import raises_input_error
from tests.slide_files import (
    corrupt_tiles,
    create_tissue_image,
    write_dicom_slide,
    write_mirax_slide,
    write_tiff_slide,
)

pytest.importorskip("openslide")

TILER = Tiler(TileOptions(kind="tissue", mpp=1, side=112))
TISSUE_BOX = 448, 224, 1120, 672


@pytest.fixture(scope="module")
def tissue_image():
    return create_tissue_image(1280, 768, [TISSUE_BOX])


def read_tiles(source, tiler=TILER):
    with tiler.open(source) as tiling:
        return {(*box,): tiling.read(box, tiler.options.side) for box in tiling.boxes.tolist()}


def assert_tiles_match(tiles, tissue_image):
    for box, pixels in tiles.items():
        expected = tissue_image.resize(pixels.shape[:2], Image.Resampling.BICUBIC, box)
        assert np.abs(pixels - np.asarray(expected, float)).mean() < 2.5


@pytest.mark.parametrize("slide_format", ["svs", "upload", "dicom", "tiff", "subifds", "png"])
def test_tiler_reads_same_tissue_tiles_from_every_format(tissue_image, tmp_path, slide_format):
    if slide_format in ("tiff", "subifds"):
        tissue_image = create_tissue_image(2304, 2048, [TISSUE_BOX])
        source = write_tiff_slide(
            tmp_path / "a.tif", tissue_image, (1, 2), mpp=0.5, subifds=slide_format != "tiff"
        )
        with open_slide(source) as slide:
            assert slide.downsamples == [1, 2]
    elif slide_format == "dicom":
        source = write_dicom_slide(tmp_path, tissue_image, 0.5)
    elif slide_format == "png":
        source = Frame(np.asarray(tissue_image), mpp=0.5)
    else:
        source = write_tiff_slide(tmp_path / "a.svs", tissue_image, aperio_metadata="|MPP = 0.5")
        source = source.read_bytes() if slide_format == "upload" else source
    tiles = read_tiles(source)
    assert {box[:2] for box in tiles} == {(x, y) for x in (448, 672, 896) for y in (224, 448)}
    assert_tiles_match(tiles, tissue_image)
    overview = np.asarray(open_overview(source).image)
    assert overview[..., 0].min() > 100, "the overview contains the green label or macro image"


@pytest.mark.parametrize(
    ("downsamples", "requested", "expected_level"),
    [
        ((1, 2, 4), 4, 2),
        ((1, 4.000089, 16), 4, 1),
        ((1, 4.000089, 16), 1 / 0.2527, 1),
        ((1, 4, 16), 2, 0),
        ((1, 4, 16), 3.4, 0),
        ((1, 2), 0.5, 0),
    ],
)
def test_select_level_returns_next_finer_level_within_tolerance(
    downsamples, requested, expected_level
):
    slide = FlatImage(Image.new("RGB", (1, 1)))
    slide.downsamples = downsamples
    assert slide.select_level(requested) == expected_level


def test_mirax_slide_is_one_case_with_white_unscanned_areas(tissue_image, tmp_path):
    def is_unscanned(left, top):
        return left < 256 or (left, top) == (256, 0)

    path = write_mirax_slide(tmp_path / "a.mrxs", tissue_image, 0.5, is_unscanned)
    assert scan_directory(tmp_path).images == [path]
    overview = open_overview(path)
    assert overview.box == (256, 0, 1280, 768)
    assert overview.image.getpixel((100, 100)) == (255, 255, 255)
    assert_tiles_match(
        {box: pixels for box, pixels in read_tiles(path).items() if box[0] >= 512}, tissue_image
    )
    with raises_input_error("slide_requires_tiling"):
        open_image(path)
    original_fingerprint = compute_slide_fingerprint(path)
    with (tmp_path / "a/Data0000.dat").open("ab") as data:
        data.write(b"more")
    assert compute_slide_fingerprint(path) != original_fingerprint
    shutil.rmtree(tmp_path / "a")
    with raises_input_error("damaged_slide", "a.mrxs"):
        open_overview(path)


def test_dicom_slide_is_one_case_in_directory_and_manifest(tissue_image, tmp_path):
    finest = [
        write_dicom_slide(tmp_path / "a", tissue_image, 0.5, series)
        for series in ("1.2.3", "1.2.4")
    ]
    (tmp_path / "a/scan.vsi").write_bytes(b"unsupported vendor format")
    scan = scan_directory(tmp_path)
    assert scan.images == finest
    assert ".vsi files (1)" in scan.notes[0]
    manifest = pd.DataFrame({"path": sorted(map(str, tmp_path.glob("a/*.dcm"))), "label": "benign"})
    loaded = load_dataset(manifest, DataOptions(), require_labels=False)
    assert loaded.image_sizes.tolist() == [[768, 1280]] * 2
    assert loaded.description.startswith("slides")


def test_load_images_reports_each_unusable_slide_and_keeps_the_rest(tissue_image, tmp_path):
    def write_slide(name, metadata="|MPP = 0.5", image=tissue_image):
        return write_tiff_slide(tmp_path / f"{name}.svs", image, aperio_metadata=metadata)

    write_slide("valid")
    write_slide("valid with objective", "|AppMag = 20|MPP = 0.499")
    write_slide("in_manifest", "")
    write_slide("missing_mpp", "|AppMag = 20")
    write_slide("inconsistent_mpp", "|AppMag = 20|MPP = 0.25")
    write_slide("coarse", "|MPP = 8")
    write_slide("empty", image=create_tissue_image(1280, 768, []))
    corrupt_tiles(write_slide("corrupt"), slice(None))
    truncated_path = write_slide("truncated")
    truncated_path.write_bytes(truncated_path.read_bytes()[:300])
    rows = pd.DataFrame(
        {"path": sorted(path.name for path in tmp_path.iterdir()), "label": "benign"}
    )
    manifest = tmp_path / "s.csv"
    rows.assign(mpp=rows["path"].map({"in_manifest.svs": 0.5})).to_csv(manifest)

    def get_error_reasons(**settings):
        options = DataOptions(**settings)
        errors = scan_cases(read_source(manifest, options), options, TilingRequirements()).errors
        return {name.removesuffix(".svs"): error.reason for name, error in errors.items()}

    with raises_input_error("damaged_slide") as truncation_error:
        open_overview(truncated_path)
    expected_values = {
        "missing_mpp": ["20×", "0.5", "--mpp"],
        "inconsistent_mpp": ["0.25", "20×", "0.5", "--mpp"],
        "coarse": [" 8 ", " 1;"],
        "empty": ["tiles.keep_pen"],
        "corrupt": [pyramid.DAMAGED_SLIDE_REASON],
        "truncated": [truncation_error.value.reason],
    }
    reasons = get_error_reasons()
    assert reasons.keys() == expected_values.keys()
    for name, values in expected_values.items():
        assert all(value in reasons[name] for value in values), reasons[name]
    assert get_error_reasons(mpp=0.5).keys() == reasons.keys() - {"missing_mpp", "inconsistent_mpp"}
    with raises_input_error("unreadable_files", "missing_mpp.svs", "--skip-unreadable"):
        load_dataset(manifest, DataOptions(), require_labels=False)
    loaded = load_dataset(manifest, DataOptions(skip_unreadable=True), require_labels=False)
    assert len(loaded.cases) == 3


@pytest.mark.parametrize("name", ["a.svs", "a.tif"])
def test_damaged_tile_does_not_affect_other_tiles(tmp_path, name):
    tissue_image = create_tissue_image(2304, 2048, [TISSUE_BOX])
    aperio = "|MPP = 0.5" if name == "a.svs" else None
    path = write_tiff_slide(tmp_path / name, tissue_image, aperio_metadata=aperio, mpp=0.5)
    # Tile 10 starts at (256, 256).
    tiles = read_tiles(corrupt_tiles(path, [10]))
    assert {box[:2] for box, pixels in tiles.items() if pixels is None} <= {(448, 224), (448, 448)}
    intact_tiles = {box: pixels for box, pixels in tiles.items() if pixels is not None}
    assert_tiles_match(intact_tiles, tissue_image)
    assert len(intact_tiles) >= 4 and open_overview(path).is_damaged


def test_overview_falls_back_to_finer_level_if_damaged(tissue_image, tmp_path, monkeypatch):
    monkeypatch.setattr(pyramid, "_OVERVIEW_PIXELS", 320 * 192)
    path = corrupt_tiles(
        write_tiff_slide(tmp_path / "a.svs", tissue_image, aperio_metadata=""), [1], level=1
    )
    overview = open_overview(path)
    assert not overview.is_damaged
    assert_tiles_match({(1024, 0, 1280, 256): np.asarray(overview.image)[:64, 256:]}, tissue_image)


def test_tiles_fall_back_to_finer_level_if_damaged(tissue_image, tmp_path):
    path = write_tiff_slide(tmp_path / "a.svs", tissue_image, aperio_metadata="|MPP = 0.25")
    tiles = read_tiles(corrupt_tiles(path, slice(None), level=1))
    assert tiles and all(pixels is not None for pixels in tiles.values())
    assert_tiles_match(tiles, tissue_image)


def test_green_stain_is_tissue_with_keep_pen(tissue_image, tmp_path):
    green = Image.fromarray(np.asarray(tissue_image)[..., [1, 0, 2]])
    path = write_tiff_slide(tmp_path / "a.svs", green, aperio_metadata="|MPP = 1")
    manifest = pd.DataFrame({"path": [str(path)], "label": "benign"})
    requirements = TileOptions(keep_pen=True).requirements
    assert load_dataset(
        manifest, DataOptions(), require_labels=False, tiles=requirements
    ).slide_mpps == (1,)
    with pytest.raises(InputError, match=r"tiles\.keep_pen"):
        load_dataset(manifest, DataOptions(), require_labels=False)


def test_oversized_slide_is_rejected_without_decoding(tmp_path):
    shape, tile = (4096, 600_000, 3), (4096, 4096)
    empty = (b"" for _ in range(147))
    tifffile.imwrite(tmp_path / "a.tif", empty, shape=shape, dtype="u1", tile=tile, compression=8)
    start = time.process_time()
    with raises_input_error("slide_too_large", "a.tif", "600000×4096", "500,000"):
        open_overview(tmp_path / "a.tif")
    assert time.process_time() - start < 1


def test_missing_openslide_error_names_slides_extra(tissue_image, tmp_path, monkeypatch):
    path = write_tiff_slide(tmp_path / "a.svs", tissue_image, aperio_metadata="")
    monkeypatch.setitem(sys.modules, "openslide", None)
    with raises_input_error("missing_openslide", "a.svs", "jbc[slides]"):
        open_overview(path)


def test_is_whole_slide_rejects_small_tiled_tiff(tissue_image, tmp_path):
    assert not is_whole_slide(write_tiff_slide(tmp_path / "a.tif", tissue_image))


def test_real_slides_give_mpp_or_resolution_error(real_data):
    with TILER.open(real_data / "slides/cmu_small_region.svs") as tiling:
        assert tiling.mpp == 0.499
        assert 0.25 < tiling.foreground.mask.mean() < 0.45
    with raises_input_error("missing_mpp", "--mpp"):
        read_tiles(real_data / "slides/tcga-cr-7395-01a-01-ts1.svs")
    with raises_input_error("resolution_too_coarse", 29):
        read_tiles(real_data / "slides/camelyon-coarse.dcm")
