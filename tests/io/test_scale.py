import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from jbc.data.dataset import DataOptions
from jbc.data.read import read_dataset
from jbc.errors import InputError
from jbc.io.images.scale import read_declared_mpp
from tests.inputs import load_images

PIXELS = np.zeros((8, 8, 3), np.uint8)


def encode_tiff(**options):
    tifffile.imwrite(file := io.BytesIO(), PIXELS, **options)
    return file.getvalue()


def encode_with_dpi(image_format, dpi):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), image_format, dpi=(dpi, dpi))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "mpp"),
    [
        (encode_tiff(ome=True, metadata={"PhysicalSizeX": 0.25}), 0.25),
        (encode_tiff(ome=True, metadata={"PhysicalSizeX": 460, "PhysicalSizeXUnit": "nm"}), 0.46),
        (encode_tiff(ome=True, metadata={"PhysicalSizeX": 1, "PhysicalSizeXUnit": "pixel"}), 0),
        (encode_tiff(imagej=True, resolution=(2, 2), metadata={"unit": "um"}), 0.5),
        (encode_tiff(imagej=True, resolution=(2, 2)), 0),
        (
            encode_tiff(
                description="Aperio Image Library\n8x8|AppMag = 20|MPP = 0.4990", metadata=None
            ),
            0.499,
        ),
        (encode_tiff(resolution=(40_000, 40_000), resolutionunit="centimeter"), 0.25),
        (encode_tiff(), 0),
        *((encode_with_dpi(image_format, 50_800), 0.5) for image_format in ("TIFF", "PNG", "JPEG")),
        *(
            (encode_with_dpi(image_format, dpi), 0)
            for image_format in ("TIFF", "PNG", "JPEG")
            for dpi in (72, 96, 4800)
        ),
        (b"II*\0 damaged", 0),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else value,
)
def test_read_declared_mpp_accepts_only_microscope_resolutions(content, mpp):
    assert read_declared_mpp(content) == pytest.approx(mpp, rel=1e-3)


def test_read_declared_mpp_reads_real_slide_and_ignores_radiographs(real_data):
    assert not any(map(read_declared_mpp, (real_data / "dicom").glob("*.dcm")))
    assert read_declared_mpp(real_data / "slides/cmu_small_region.svs") == pytest.approx(0.499)


def test_manifest_mpp_overrides_file_unless_cell_is_empty(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.png").write_bytes(encode_with_dpi("PNG", 50_800))
    manifest = tmp_path / "cases.csv"
    manifest.write_text("path;label;MPP\na.png;benign;0,25\nb.png;malignant;\n")
    for images in (
        read_dataset(manifest, DataOptions()).image_refs,
        load_images(manifest).image_refs,
    ):
        assert [read_declared_mpp(image) for image in images] == pytest.approx([0.25, 0.5])
    manifest.write_text("path,label,mpp\na.png,benign,40\nb.png,malignant,0.5\n")
    with pytest.raises(InputError, match="mpp"):
        read_dataset(manifest, DataOptions())
