"""Every encoding of a mask gives the same foreground, or an error that offers --mask-value."""

import io
import json

import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage.draw import disk

from jbc.data.dataset import DataOptions
from jbc.data.ground_truth_masks import drop_unusable_masks, list_case_masks, read_mask
from jbc.data.mask_values import AmbiguousMaskError, require_known_foreground
from jbc.data.read import read_dataset
from jbc.segmentation.dice import compute_dice
from tests.assertions import raises_input_error

SHAPE = (72, 88)
IMAGE = np.random.default_rng(1).integers(0, 255, SHAPE, np.uint8)
BLACK, WHITE, RED, GREEN = (0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 255, 0)


def draw_disk(center, radius):
    mask = np.zeros(SHAPE, bool)
    mask[disk(center, radius, shape=SHAPE)] = True
    return mask


LESION, OTHER = draw_disk((30, 33), 15), draw_disk((52, 70), 9)
RIM = draw_disk((30, 33), 17) & ~LESION


def create_mask_image(background, foreground, other=None, other_region=OTHER):
    levels = np.array([background, foreground, background if other is None else other], np.uint8)
    return Image.fromarray(levels[LESION + 2 * other_region])


def create_palette_image(indices, *colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.ravel(colors).tolist())
    return image


def compress(image, quality=70):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


def read_foreground(path, mask_values=()):
    require_known_foreground([path], mask_values)
    return read_mask([path], IMAGE, mask_values)


UNAMBIGUOUS = {
    "white palette": create_palette_image(LESION, WHITE, RED),
    "colored palette": create_palette_image(LESION, (68, 1, 84), (253, 231, 36)),
    "reordered palette": create_palette_image(~LESION, WHITE, BLACK),
    "black palette": create_palette_image(LESION, BLACK, BLACK),
    "interpolated": create_mask_image(0, 255).resize((50, 41), Image.LANCZOS).resize(SHAPE[::-1]),
    "dim jpeg": compress(create_mask_image(0, 100)),
    "red jpeg": compress(create_mask_image(BLACK, RED)),
    "palette jpeg": compress(create_mask_image(0, 255)).convert("RGB").quantize(32),
    **{
        f"jpeg {quality}": compress(create_mask_image(0, 255), quality)
        for quality in (10, 50, 90, 100)
    },
}
AMBIGUOUS = {
    "inverted": (create_mask_image(255, 0), (0,)),
    "inverted jpeg": (compress(create_mask_image(255, 0)), (0,)),
    "no zero": (create_mask_image(2, 1), (1,)),
    "two classes": (create_mask_image(0, 2, 1), (2,)),
    "ignore region": (create_mask_image(0, 1, 255), (1,)),
    "ignore rim": (create_mask_image(0, 1, 255, RIM), (1,)),
    "gray classes jpeg": (compress(create_mask_image(0, 128, 255), 90), (128,)),
    "white background": (create_mask_image(WHITE, RED), ("#ff0000",)),
    "white background jpeg": (compress(create_mask_image(WHITE, RED), 90), ("#ff0000",)),
    "reordered white palette": (create_palette_image(~LESION, RED, WHITE), ("#ff0000",)),
    "blue on white": (create_mask_image(WHITE, (0, 0, 255)), ("#0000ff",)),
    "two colors": (create_mask_image(BLACK, GREEN, RED), ("#00ff00",)),
    "palette classes": (create_palette_image(LESION + 2 * OTHER, WHITE, RED, GREEN), (1,)),
}


@pytest.mark.parametrize("encoding", UNAMBIGUOUS)
def test_read_mask_decodes_unambiguous_encoding(tmp_path, encoding):
    UNAMBIGUOUS[encoding].save(path := tmp_path / "mask.png")
    assert compute_dice(read_foreground(path), LESION) > 0.97


@pytest.mark.parametrize("encoding", AMBIGUOUS)
def test_ambiguous_encoding_lists_the_value_that_selects_the_object(tmp_path, encoding):
    image, mask_values = AMBIGUOUS[encoding]
    image.save(path := tmp_path / "mask.png")
    with pytest.raises(AmbiguousMaskError, match=rf" {mask_values[0]} \(.*--mask-value N"):
        read_foreground(path)
    assert compute_dice(read_foreground(path, mask_values), LESION) > 0.95


@pytest.mark.parametrize("dtype", ["uint16", "int16", "int32", "float32"])
def test_mask_values_select_stored_values_of_deep_tiff(tmp_path, dtype):
    ignore_value = -1 if dtype != "uint16" else 65535
    tifffile.imwrite(path := tmp_path / "m.tif", (300 * LESION + ignore_value * RIM).astype(dtype))
    with raises_input_error("multiple_mask_values", f" {ignore_value} "):
        read_foreground(path)
    assert np.array_equal(read_foreground(path, (300,)), LESION)
    assert np.array_equal(read_foreground(path, (300, ignore_value)), LESION | RIM)


def test_mask_value_that_no_mask_has_is_rejected(tmp_path):
    create_mask_image(0, 255).save(path := tmp_path / "mask.png")
    with raises_input_error("mask_value_not_found", "data.mask_values", 1):
        read_foreground(path, (1,))


@pytest.mark.parametrize("label_step", [1, 12, 3000])
def test_instance_maps_give_the_union_of_their_objects(tmp_path, label_step):
    labels = np.zeros(SHAPE, np.uint16 if label_step > 12 else np.uint8)
    for index, (row, column) in enumerate(np.ndindex(4, 5), 1):
        labels[draw_disk((9 + 17 * row, 9 + 17 * column), 5)] = index * label_step
    sparse_labels = labels * (labels <= 2 * label_step)
    paths = [tmp_path / "dense.png", tmp_path / "sparse.png"]
    for path, values in zip(paths, (labels, sparse_labels), strict=True):
        Image.fromarray(values).save(path)
    require_known_foreground(paths, ())
    assert np.array_equal(read_mask(paths[:1], IMAGE), labels > 0)
    assert np.array_equal(read_mask(paths[1:], IMAGE), sparse_labels > 0)


def test_set_may_have_a_full_mask_and_one_color_for_each_class(tmp_path):
    masks = [
        create_mask_image(BLACK, RED),
        create_mask_image(BLACK, GREEN),
        create_mask_image(RED, RED),
        create_mask_image(0, 0),
    ]
    for index, mask in enumerate(masks):
        mask.save(tmp_path / f"{index}.png")
    require_known_foreground(tmp_path.iterdir(), ())
    assert read_mask([tmp_path / "2.png"], IMAGE).all()


def test_minority_of_inverted_masks_is_rejected(tmp_path):
    for index in range(4):
        create_mask_image(0, 255).save(tmp_path / f"{index}.png")
    create_mask_image(255, 0).save(tmp_path / "inverted.png")
    with raises_input_error("inconsistent_mask_polarity", "1 of 5", "inverted.png"):
        require_known_foreground(tmp_path.iterdir(), ())
    # Among tiles whose objects cross the border, it is an object with a hole.
    Image.fromarray(draw_disk((0, 0), 60)).save(tmp_path / "corner.png")
    require_known_foreground(tmp_path.iterdir(), ())


def test_training_data_uses_mask_values_and_nnunet_label_names(tmp_path):
    for directory, name, image in [
        ("imagesTr", "a_0000", Image.fromarray(IMAGE)),
        ("labelsTr", "a", create_mask_image(0, 2, 1)),
    ]:
        (tmp_path / directory).mkdir()
        image.save(tmp_path / directory / f"{name}.png")
    labels = {"background": 0, "cyst": 1, "tumor": 2}
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    with raises_input_error("multiple_mask_values", "2 ('tumor', "):
        drop_unusable_masks(read_dataset(tmp_path, DataOptions(task="masks")))
    dataset = drop_unusable_masks(
        read_dataset(tmp_path, DataOptions(task="masks", mask_values="2"))
    )
    assert np.array_equal(
        read_mask(list_case_masks(dataset)[0], IMAGE, dataset.mask_values), LESION
    )
