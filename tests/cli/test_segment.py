"""The command `jbc segment`, on synthetic nuclei and tumours with known masks."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from skimage.draw import disk

import jbc
from tests.assertions import assert_cli_error


def make_disc_mask(size, *centres, radius=8):
    """Return a boolean mask of shape `size`, with a disc of `radius` at each of `centres`."""
    mask = np.zeros(size, bool)
    for centre in centres:
        mask[disk(centre, radius)] = True
    return mask


NUCLEI = make_disc_mask((70, 90), (15, 20), (20, 60), (50, 35), (52, 72))
TUMOUR = make_disc_mask((60, 50), (30, 22), radius=10)
BRIGHT_ARGUMENTS = "--method", "bright"


def save_image(path, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)


def add_noise(values):
    return np.random.default_rng(0).normal(values, 3).clip(0, 255).astype(np.uint8)


def make_tissue_tile():
    """Return an H&E-coloured image whose ground-truth mask is `NUCLEI`."""
    return add_noise(np.where(NUCLEI[..., None], (85, 55, 140), (225, 160, 200)))


def make_tumour_scan():
    """Return a greyscale image whose bright region is `TUMOUR`."""
    return add_noise(10 + 80 * make_disc_mask((60, 50), (30, 25), radius=22) + 120 * TUMOUR)


def read_mask(path):
    values = np.asarray(Image.open(path))
    assert set(np.unique(values)) <= {0, 255}
    return values > 0


def parse_table(result):
    return pd.read_csv(io.StringIO(result.stdout))


def test_segment_writes_overlays_and_dice_and_requires_method_for_greyscale(cli):
    save_image("in/tile.jpg", make_tissue_tile())
    save_image("in/scan.png", np.dstack(3 * [make_tumour_scan()]))
    save_image("ground_truth/tile.png", NUCLEI)
    # A 16-bit label map, whose label 1 would be rounded to 0 by a conversion to 8 bits.
    save_image("ground_truth/scan.tif", TUMOUR.astype("u2"))
    rejection = cli("segment", "in", "--out", "out")
    assert rejection.exit_code == 2 and "--method bright" in rejection.stderr
    assert not Path("out").exists()
    result = cli("segment", "in/tile.jpg", "--out", "tiles", "--truth", "ground_truth")
    rows, mask = parse_table(result), read_mask("tiles/tile.png")
    assert rows["method"].tolist() == ["nuclei"]
    assert rows.equals(pd.read_csv("tiles/dice.csv"))
    assert rows["dice"][0] == pytest.approx(2 * (mask & NUCLEI).sum() / (mask.sum() + NUCLEI.sum()))
    assert f"{rows['dice'].mean():.3f}" in result.stderr
    tumour = cli(
        "segment", "in/scan.png", "--out", "out", "--truth", "ground_truth", "--method", "bright"
    )
    assert min(rows["dice"][0], parse_table(tumour)["dice"][0]) > 0.88
    changed = (
        np.asarray(Image.open("out/overlays/scan.png")) != make_tumour_scan()[..., None]
    ).any(-1)
    assert changed.any() and not changed[~read_mask("out/scan.png")].any() and not changed[30, 22]


def test_segment_requires_method_for_tinted_scan(cli):
    scan = make_tumour_scan().clip(12, 243)
    save_image("scan.png", np.dstack([scan + 12, scan, scan - 12]))
    result = cli("segment", "scan.png", "--out", "out")
    assert result.exit_code == 2 and "--method bright" in result.stderr


def test_segment_merges_manifest_masks_for_dice(cli):
    save_image("in/images/a.png", make_tissue_tile())
    save_image("in/left.png", NUCLEI & (np.arange(90) < 48))
    save_image("in/right.png", NUCLEI & (np.arange(90) >= 48))
    Path("in/t.csv").write_text("path,mask\nimages/a.png,left.png\nimages/a.png,right.png\n")
    rows = parse_table(cli("segment", "in/t.csv", "--out", "out"))
    assert len(rows) == 1 and rows["dice"][0] > 0.88


def test_audit_and_segment_require_mask_value_for_label_maps(cli):
    save_image("in/a.png", make_tissue_tile())
    save_image("in/a_mask.png", np.where(NUCLEI, 3, 7).astype(np.uint8))
    for arguments in (["audit", "in"], ["segment", "in", "--out", "out"]):
        rejection = cli(*arguments)
        assert rejection.exit_code == 2 and "--mask-value 3" in rejection.stderr
    assert parse_table(cli("segment", "in", "--out", "out", "--mask-value", "3"))["dice"][0] > 0.88
    assert jbc.segment("in", "inverse", mask_values=[7])["dice"][0] < 0.1


def test_segment_merges_sibling_masks_and_excludes_them_from_input(cli):
    save_image("in/a (1).png", make_tissue_tile())
    save_image("in/a (1)_mask.png", NUCLEI & (np.arange(90) < 48))
    save_image("in/a (1)_mask_1.png", NUCLEI & (np.arange(90) >= 48))
    rows = parse_table(
        cli("segment", *Path("in").iterdir(), "--out", "out", "--method", "saliency")
    )
    assert len(rows) == 1 and rows["dice"][0] > 0.9


def test_segment_disambiguates_images_with_same_name(cli):
    for directory, step in (("left", 1), ("right", -1)):
        save_image(f"in/{directory}/x.png", make_tumour_scan()[:, ::step])
        save_image(f"ground_truth/{directory}/x.png", TUMOUR[:, ::step])
    save_image("in/left/X.bmp", make_tumour_scan())
    save_image("in/left-x.png", make_tumour_scan())
    result = cli(
        "segment",
        "in",
        "in/left/x.png",
        "--out",
        "out",
        "--truth",
        "ground_truth",
        *BRIGHT_ARGUMENTS,
    )
    rows = parse_table(result)
    names = [Path(mask).stem for mask in rows["mask"]]
    assert names == ["left-X-2", "left-x-3", "left-x", "right-x"]
    assert (rows["dice"] > 0.95).tolist() == [False, True, False, True]
    assert all(name in result.stderr for name in ("X.bmp", "left-x.png"))


@pytest.mark.parametrize("method", ["nuclei", "saliency", "spectral", "bright"])
def test_segment_returns_empty_mask_for_blank_image_and_preserves_size(cli, method):
    blank_images = {
        "black": np.zeros((30, 40), "u1"),
        "glass": add_noise(np.full((50, 40, 3), 240)),
    }
    degenerate_images = {
        "dot": make_tissue_tile()[:1, :1],
        "row": make_tissue_tile()[15:16],
        "column": make_tissue_tile()[:, 20:21],
    }
    for name, pixels in (blank_images | degenerate_images).items():
        save_image(f"in/{name}.png", pixels)
    assert cli("segment", "in", "--out", "out", "--method", method).exit_code == 0
    assert not any(read_mask(f"out/{name}.png").any() for name in blank_images)
    assert all(
        read_mask(f"out/{name}.png").shape == degenerate_images[name].shape[:2]
        for name in degenerate_images
    )


def test_segment_preserves_input_order_and_mask_correspondence(cli):
    shifts = range(24)
    for shift in shifts:
        save_image(
            f"in/{shift:02}.png", np.roll(make_tissue_tile(), shift // 3, axis=1)[shift % 3 :]
        )
    Path("in/11.png").write_text("not an image")
    errors = []
    rows = jbc.segment("in", "out", on_unreadable=errors.append)
    assert len(errors) == 1 and "11.png" in str(errors[0])
    for shift, row in zip(np.delete(shifts, 11), rows.itertuples(), strict=True):
        assert Path(row.path).name == Path(row.mask).name == f"{shift:02}.png"
        expected = np.roll(NUCLEI, shift // 3, axis=1)[shift % 3 :]
        assert np.mean(read_mask(row.mask) != expected) < 0.015


def test_segment_reports_invalid_inputs_and_processes_the_others(cli):
    for name in ("good", "resized"):
        save_image(f"in/{name}.png", make_tumour_scan())
    save_image("in/resized_mask.png", NUCLEI)
    Path("in/broken.png").write_text("not an image")
    result = cli("segment", "in", "absent.png", "--out", "out", *BRIGHT_ARGUMENTS)
    assert result.exit_code == 2
    assert all(name in result.stderr for name in ("broken.png", "absent.png", "90×70"))
    assert [path.name for path in Path("out").glob("*.png")] == ["good.png"]


@pytest.mark.parametrize(
    ("arguments", "code", "expected_value"),
    [
        (["--out", "in"], "output_exists", "scan.png"),
        (["--out", "in/scan.png"], "output_not_a_directory", "in/scan.png"),
        (["--out", "out", "--method", "nucleus"], "unknown_segmentation_method", "'nuclei'"),
        (["--out", "out", "--method", "window"], "method_requires_run", "--run"),
        (["--out", "out", "--method", "bright", "--run", "run"], "method_takes_no_run", "--run"),
        (["--out", "out", "--run", "run", "--stride", "65"], "invalid_window", "--stride"),
        (["--out", "out", "--run", "nowhere"], "run_not_found", "nowhere"),
        (["--out", "out", "--truth", "in"], "no_ground_truth_masks", "scan_mask.png"),
        (["--out", "out", "--truth", "nowhere"], "ground_truth_not_a_directory", "--truth nowhere"),
    ],
)
def test_segment_rejects_invalid_options_and_writes_nothing(cli, arguments, code, expected_value):
    save_image("in/scan.png", make_tumour_scan())
    result = cli("segment", "in", *arguments)
    assert_cli_error(result, code, expected_value)
    assert sorted(map(str, Path().rglob("*"))) == ["in", "in/scan.png"]
    assert np.array_equal(Image.open("in/scan.png"), make_tumour_scan())


@pytest.mark.parametrize("is_10_bit", [False, True])
def test_window_method_marks_positive_windows_at_training_bit_depth(cli, is_10_bit):
    rng = np.random.default_rng(0)

    def make_texture(std, size=(32, 32)):
        values = rng.normal(128, std, size).clip(0, 255)
        # Without data.bits, a single 10-bit image would be decoded as a dark 12-bit image.
        return (4.1 * values).astype(np.uint16) if is_10_bit else values.astype(np.uint8)

    for number in range(12):
        save_image(f"crops/normal/{number}.png", make_texture(10))
        save_image(f"crops/abnormal/{number}.png", make_texture(50))
    config = jbc.load_config().with_values(
        {
            "network.trunk": "none",
            "features.families": ["glcm"],
            "selection.optimizer": "none",
            "classifier.kind": "lda",
            "data.positive": "abnormal",
            "data.bits": 10,
            "preprocess.size": [32],
        }
    )
    jbc.train("crops", config, out="run")
    save_image("mammogram.png", np.hstack([make_texture(10, (40, 80)), make_texture(50, (40, 80))]))
    cli("segment", "mammogram.png", "--out", "out", "--run", "run", "--window", 32, "--stride", 8)
    mask = read_mask("out/mammogram.png")
    assert mask.shape == (40, 160) and not mask[:, :50].any() and mask[:, 110:].all()


def test_nuclei_method_has_higher_dice_than_saliency_on_real_tiles(real_data, tmp_path):
    images, masks = real_data / "nuclei/images", real_data / "nuclei/masks"
    stain_dice, saliency_dice = (
        jbc.segment(images, tmp_path / method, method=method, truth=masks)["dice"].mean()
        for method in ("nuclei", "saliency")
    )
    assert stain_dice > max(0.7, saliency_dice) and saliency_dice > 0.6
