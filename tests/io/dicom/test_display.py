import io
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import Dataset, uid
from pydicom.pixels import apply_modality_lut, apply_voi_lut

import jbc
from jbc.config.resolution import load_and_summarise
from jbc.data.discovery import find_images
from jbc.errors import InputError
from jbc.io.frames import Frame
from jbc.io.images import decode_image, open_image
from tests.assertions import raises_input_error
from tests.dicom_files import encode_dicom
from tests.inputs import load_images

RNG = np.random.default_rng(0)
GRAY = RNG.integers(0, 256, (20, 30), dtype=np.uint8)
GRAY_12_BIT = np.rint(GRAY * (4095 / 255)).astype(np.uint16)
COLOUR = RNG.integers(0, 256, (20, 30, 3), dtype=np.uint8)
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
ENCODERS = {
    uid.JPEGLosslessSV1: lambda values, bits: imagecodecs.jpeg8_encode(
        values, lossless=True, bitspersample=bits
    ),
    uid.JPEGLSLossless: lambda values, bits: imagecodecs.jpegls_encode(values),
    uid.JPEG2000Lossless: lambda values, bits: imagecodecs.jpeg2k_encode(
        values, codecformat="j2k", reversible=True, bitspersample=bits
    ),
}


def decode_pixels(source):
    return np.asarray(decode_image(source).image)


def create_sequence(**tags):
    """Return a DICOM sequence of one item with `tags`."""
    sequence_item = Dataset()
    sequence_item.update(tags)
    return [sequence_item]


def create_lut_sequence(entries, first_input, bits):
    lut = Dataset()
    lut.add_new("LUTDescriptor", "US", [len(entries), first_input, bits])
    lut.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
    return [lut]


@pytest.mark.parametrize(
    ("values", "tags"),
    [
        (GRAY, {}),
        (GRAY, {"WindowCenter": [128, 10], "WindowWidth": [256, 20]}),
        (GRAY, {"WindowCenter": None, "WindowWidth": None}),
        (GRAY, {"WindowCenter": 0, "WindowWidth": 0}),
        (GRAY.astype(np.uint16) * 257, {}),
        (GRAY_12_BIT, {}),
        (GRAY_12_BIT | 0x8000, {"BitsStored": 12, "HighBit": 11}),
        (GRAY_12_BIT, {"bits": 12, "syntax": uid.ImplicitVRLittleEndian}),
        (GRAY_12_BIT, {"bits": 12, "syntax": uid.DeflatedExplicitVRLittleEndian}),
        (GRAY_12_BIT, {"bits": 12, "syntax": uid.RLELossless}),
        (4095 - GRAY_12_BIT, {"bits": 12, "photometric": "MONOCHROME1"}),
        (
            4095 - GRAY_12_BIT,
            {"bits": 12, "photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
        ),
        (4095 - GRAY_12_BIT, {"bits": 12, "PresentationLUTShape": "INVERSE"}),
        (4095 - GRAY_12_BIT, {"bits": 12, "RescaleSlope": -1, "RescaleIntercept": 4095}),
        (GRAY_12_BIT.astype(np.int16) - 1024, {"RescaleSlope": 1, "RescaleIntercept": 1024}),
        (255 - GRAY, {"VOILUTSequence": create_lut_sequence(np.arange(256)[::-1] * 257, 0, 16)}),
        (
            GRAY_12_BIT,
            {"VOILUTSequence": create_lut_sequence(np.rint(np.arange(4096) * 255 / 4095), 0, 8)},
        ),
        (
            255 - GRAY,
            {"ModalityLUTSequence": create_lut_sequence(np.arange(256)[::-1] * 257, 0, 16)},
        ),
    ],
)
def test_decode_image_recovers_grayscale_pixels_from_every_encoding(values, tags):
    np.testing.assert_array_equal(decode_pixels(encode_dicom(values, **tags)), GRAY)


@pytest.mark.parametrize("syntax", ENCODERS)
def test_lossless_codec_decodes_intact_frame_and_rejects_corrupt_frame(syntax):
    stream = ENCODERS[syntax](GRAY_12_BIT, 12)
    np.testing.assert_array_equal(
        decode_pixels(encode_dicom(GRAY_12_BIT, bits=12, syntax=syntax, encoded=[stream])), GRAY
    )
    larger = ENCODERS[syntax](np.tile(GRAY_12_BIT, 2), 12)
    for damaged in (stream[: len(stream) // 2], larger, bytes(64)):
        with raises_input_error("corrupt_image", syntax.name):
            decode_pixels(encode_dicom(GRAY_12_BIT, bits=12, syntax=syntax, encoded=[damaged]))


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_rescale_and_window_match_pydicom_and_precede_inversion(function):
    tags = {"RescaleSlope": 2, "RescaleIntercept": -100, "WindowCenter": 3000, "WindowWidth": 999}
    content = encode_dicom(GRAY_12_BIT, "MONOCHROME1", 12, VOILUTFunction=function, **tags)
    file = pydicom.dcmread(io.BytesIO(content))
    normalized = (apply_voi_lut(apply_modality_lut(file.pixel_array, file), file) + 100) / (
        2 * 4095
    )
    np.testing.assert_allclose(decode_pixels(content), 255 - 255 * normalized, atol=0.501)
    assert decode_image(content).steps == ("DICOM", "rescale", "window", "inverted")


@pytest.mark.parametrize(
    ("values", "tags"),
    [
        (GRAY.astype(np.uint16) * 4 + 90, {"bits": 14}),
        (GRAY.astype(np.uint16) * 3 + 5, {"bits": 16}),
        (GRAY.astype(np.uint16) + 30000, {"bits": 16}),
        (GRAY.astype(np.int16) * 3 - 300, {"bits": 12}),
        (GRAY.astype(np.uint16) * 7, {"bits": 12, "Modality": "MR"}),
        (GRAY.astype(np.uint16) * 2, {"bits": 16, "RescaleSlope": 2, "RescaleIntercept": -1024}),
        (4095 - GRAY.astype(np.uint16), {"bits": 12, "photometric": "MONOCHROME1"}),
    ],
)
def test_low_contrast_frame_without_window_is_stretched(values, tags):
    content = encode_dicom(values, **tags)
    np.testing.assert_array_equal(decode_pixels(content), GRAY)
    assert np.ptp(decode_pixels(Frame(content, as_stored=True))) < 128


def test_format_2_run_decodes_frames_as_stored(tmp_path):
    saved_config = jbc.load(Path(__file__).parents[2] / "runs/saved/format-2/psownn").config
    assert saved_config.preprocess.stain_glass
    (tmp_path / "benign").mkdir()
    (tmp_path / "benign/a.dcm").write_bytes(encode_dicom(GRAY_12_BIT // 5, bits=12))
    keys = set()
    for as_stored, expected in ((saved_config.data.dicom_as_stored, GRAY / 5), (False, GRAY)):
        config = jbc.load_config().with_values({"data.dicom_as_stored": as_stored})
        dataset = load_and_summarise(tmp_path, config, labelled=False)[0]
        for source in (
            *dataset.image_refs,
            *load_images(tmp_path, dicom_as_stored=as_stored).image_refs,
        ):
            np.testing.assert_allclose(decode_pixels(source), expected, atol=0.6)
        keys.add(dataset.cases["fingerprint"][0])
    # The keys must differ, or the two settings would share cache entries.
    assert len(keys) == 2


def test_contrast_stretch_is_continuous_and_skips_8_bit_frames():
    ramps = [np.uint16(GRAY / 255 * peak) for peak in range(1200, 2400, 15)]
    means = [decode_pixels(encode_dicom(ramp, bits=12)).mean() for ramp in ramps]
    assert np.abs(np.diff(np.log(means))).max() < 0.05
    np.testing.assert_array_equal(decode_pixels(encode_dicom(GRAY // 9)), GRAY // 9)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("window", [{}, {"WindowCenter": 512, "WindowWidth": 1024}])
@pytest.mark.parametrize(
    ("dtype", "padding_value", "padding_tags"),
    [("i2", -32768, [-32768]), ("i2", -2000, [63536]), ("u2", 65000, [65535, 60000])],
)
def test_padding_is_black_and_excluded_from_intensity_range(
    photometric, window, dtype, padding_value, padding_tags
):
    tissue = GRAY.astype(dtype) * 4
    padded = np.hstack([tissue, np.full_like(tissue, padding_value)])
    file = pydicom.dcmread(io.BytesIO(encode_dicom(padded, photometric, **window)))
    for keyword, value in zip(("Value", "RangeLimit"), padding_tags, strict=False):
        file.add_new(f"PixelPadding{keyword}", "SS" if value < 0 else "US", value)
    file.save_as(content := io.BytesIO())
    left, right = np.hsplit(decode_pixels(content.getvalue()), 2)
    np.testing.assert_allclose(
        left, 255 - GRAY if photometric == "MONOCHROME1" else GRAY, atol=1.01
    )
    assert not right.any()


@pytest.mark.filterwarnings("ignore:.*Photometric Interpretation")
@pytest.mark.parametrize("options", [{"subsampling": 2}, {"subsampling": 0}, {"keep_rgb": True}])
@pytest.mark.parametrize("photometric", ["RGB", "YBR_FULL"])
def test_jpeg_colour_space_overrides_dicom_header(options, photometric):
    smooth = Image.fromarray(COLOUR[:2, :3]).resize((30, 20), Image.Resampling.BICUBIC)
    smooth.save(file := io.BytesIO(), "JPEG", quality=95, **options)
    stream = file.getvalue()
    without_app_segment = stream[:2] + stream[4 + int.from_bytes(stream[4:6]) :]
    for frame in (stream, without_app_segment):
        content = encode_dicom(COLOUR, photometric, syntax=uid.JPEGBaseline8Bit, encoded=[frame])
        np.testing.assert_allclose(decode_pixels(content), Image.open(file), atol=2.01)


def test_decode_image_recovers_rgb_and_palette_pixels():
    planes = np.moveaxis(COLOUR, -1, 0).tobytes()
    for tags in ({}, {"syntax": uid.RLELossless}, {"PlanarConfiguration": 1, "PixelData": planes}):
        np.testing.assert_array_equal(decode_pixels(encode_dicom(COLOUR, "RGB", **tags)), COLOUR)
    colours, tags = COLOUR.reshape(-1, 3)[:256], {}
    for name, channel in zip(("Red", "Green", "Blue"), colours.T, strict=True):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{name}PaletteColorLookupTableData"] = (channel.astype("<u2") << 8).tobytes()
    np.testing.assert_array_equal(
        decode_pixels(encode_dicom(GRAY, "PALETTE COLOR", **tags)), colours[GRAY]
    )


@pytest.mark.parametrize(
    ("name", "reference_name"),
    [
        *((f"MR_small_{form}", "MR_small") for form in ("RLE", "bigendian", "jpeg_ls_lossless")),
        ("MR_small_jp2klossless", "MR_small"),
        ("SC_rgb_jpeg_gdcm", "SC_rgb_rle"),
        *((name, name) for name in ("SC_rgb_dcmtk_+eb+cy+s2", "SC_jpeg_no_color_transform")),
        *((name, name) for name in ("SC_ybr_full_422_uncompressed", "SC_rgb_gdcm_KY")),
    ],
)
def test_decode_image_matches_pydicom_on_sample_files(name, reference_name):
    expected = pydicom.pixels.pixel_array(SAMPLES / f"{reference_name}.dcm")
    if expected.ndim == 2:
        expected = decode_pixels(SAMPLES / f"{reference_name}.dcm")
    np.testing.assert_array_equal(decode_pixels(SAMPLES / f"{name}.dcm"), expected)


def test_multi_frame_file_gives_one_case_and_window_per_frame(tmp_path):
    per_frame_groups = [
        create_sequence(FrameVOILUTSequence=create_sequence(WindowCenter=centre, WindowWidth=256))[
            0
        ]
        for centre in (138, 1138)
    ]
    shared_groups = create_sequence(
        PixelValueTransformationSequence=create_sequence(RescaleSlope=1, RescaleIntercept=10)
    )
    frames = np.stack([GRAY, 1255 - GRAY.astype(np.uint16)])
    tags = {
        "PerFrameFunctionalGroupsSequence": per_frame_groups,
        "SharedFunctionalGroupsSequence": shared_groups,
    }
    (path := tmp_path / "IM1").write_bytes(encode_dicom(frames, syntax=uid.RLELossless, **tags))
    dataset = load_images([path, path.read_bytes()])
    names, sources = dataset.cases, dataset.image_refs
    assert list(names["id"]) == [f"{path}#1", f"{path}#2", "2#1", "2#2"]
    np.testing.assert_array_equal(
        [decode_pixels(source) for source in sources], [GRAY, 255 - GRAY] * 2
    )
    with raises_input_error("multiple_frames", 2):
        open_image(path)


def test_dicom_detection_needs_no_suffix_or_preamble_and_skips_non_images(tmp_path):
    explicit, implicit = encode_dicom(GRAY), encode_dicom(GRAY, syntax=uid.ImplicitVRLittleEndian)
    without_file_meta = implicit[144 + int.from_bytes(implicit[140:144], "little") :]
    images = {
        "1.2.3": explicit,
        "a.png": explicit,
        "bare": without_file_meta,
        "meta": explicit[132:],
    }
    others = {
        "cut": explicit[:400],
        "mask.dcm": encode_dicom(GRAY, SOPClassUID=uid.SegmentationStorage),
    }
    others["report.dcm"] = (SAMPLES / "test-SR.dcm").read_bytes()
    others["index"] = (SAMPLES / "dicomdirtests/DICOMDIR").read_bytes()
    for name, content in (images | others).items():
        (tmp_path / name).write_bytes(content)
    assert {path.name for path in find_images(tmp_path)} == {*images, "cut"}
    for name in images:
        np.testing.assert_array_equal(decode_pixels(tmp_path / name), GRAY)
    with raises_input_error("dicom_not_an_image", "report.dcm"):
        open_image(tmp_path / "report.dcm")


def test_open_image_rejects_file_truncated_at_any_offset():
    for content in (encode_dicom(GRAY_12_BIT), encode_dicom(GRAY_12_BIT, syntax=uid.RLELossless)):
        for length in range(1, len(content) - 10, 23):
            with pytest.raises(InputError):
                open_image(content[:length])


def test_open_image_reports_unsupported_transfer_syntax():
    with raises_input_error("unsupported_transfer_syntax", "MPEG2"):
        open_image(encode_dicom(GRAY, syntax=uid.MPEG2MPML, encoded=[bytes(8)]))


def test_real_files_decode_with_full_contrast_and_correct_polarity(real_data):
    images = {path.name: decode_pixels(path) for path in find_images(real_data / "dicom")}
    assert all(np.ptp(pixels) > 200 for pixels in images.values())
    # This file is MONOCHROME1, so the decoded image is inverted.
    stored = pydicom.pixels.pixel_array(real_data / "dicom/RG3_J2KR.dcm")
    assert np.corrcoef(stored[::9].ravel(), images["RG3_J2KR.dcm"][::9].ravel())[0, 1] < -0.99
