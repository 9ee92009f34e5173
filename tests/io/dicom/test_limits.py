import io
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from pydicom import uid

from tests.dicom_files import encode_dicom

# The limits of 400 MB and 20 CPU seconds are too low to decode the files that must be rejected.
LIMITED_DECODING_SCRIPT = """
import resource, sys
from pathlib import Path
import imagecodecs, pydicom, tifffile
from jbc.runtime.library_settings import apply_library_settings
from jbc.io.images import list_frame_numbers, read_pixels
from jbc.errors import InputError

used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 400 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for path in map(Path, sys.argv[1:]):
    try:
        with apply_library_settings():
            list_frame_numbers(path)
            print(read_pixels(path, (64, 64))[-1, -1, 0])
    except InputError as error:
        print(error.code, error)
"""


def create_png_with_declared_size(size_px):
    content = bytes(imagecodecs.png_encode(np.zeros((8, 8), np.uint16)))
    header = b"IHDR" + struct.pack(">II", size_px, size_px) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def create_tiff_with_declared_size(size_px):
    tifffile.imwrite(file := io.BytesIO(), np.zeros((8, 8), np.uint16))
    file.seek(0)
    tags = tifffile.TiffFile(file).pages[0].tags
    for name in ("ImageWidth", "ImageLength"):
        tags[name].overwrite(size_px)
    return file.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS and /proc require Linux")
def test_decoding_accepts_mammogram_and_rejects_oversized_files_within_resource_limits(tmp_path):
    mammogram, tiny = np.full((5000, 3000), 40_000, np.uint16), np.zeros((8, 8), np.uint16)
    stream = bytearray(imagecodecs.jpeg2k_encode(tiny, codecformat="j2k"))
    stream[8:16] = struct.pack(">II", 60_000, 60_000)
    tifffile.imwrite(pages := io.BytesIO(), np.zeros((2001, 2, 2), np.uint8), metadata=None)
    deflated = encode_dicom(tiny, syntax=uid.DeflatedExplicitVRLittleEndian)
    deflater = zlib.compressobj(wbits=-15)
    zeros = deflater.compress(bytes(2**20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    pixel_limit, frame_limit = ["too_many_pixels", "80,000,000"], ["too_many_frames", "2,000"]
    # Each file has the expected start of its output line, and any limit that the line must contain.
    files = [
        (imagecodecs.png_encode(mammogram, level=1), ["156"]),
        (encode_dicom(mammogram, WindowCenter=32768, WindowWidth=65536), ["156"]),
        (create_png_with_declared_size(9_000), pixel_limit),
        (create_png_with_declared_size(60_000), pixel_limit),
        (create_tiff_with_declared_size(60_000), pixel_limit),
        (b"P5 9000 9000 4095 ", pixel_limit),
        (pages.getvalue(), frame_limit),
        (encode_dicom(tiny, Rows=60_000, Columns=60_000), pixel_limit),
        (encode_dicom(tiny, NumberOfFrames=10**9), frame_limit),
        (
            encode_dicom(tiny, Rows=4000, Columns=4000, NumberOfFrames=100),
            ["too_many_frames", "1,000,000,000"],
        ),
        (
            encode_dicom(tiny, syntax=uid.JPEG2000, encoded=[stream]),
            ["corrupt_image", uid.JPEG2000.name],
        ),
        (
            deflated[: 144 + int.from_bytes(deflated[140:144], "little")] + zeros * 4000,
            ["decompressed_size_limit"],
        ),
    ]
    for number, (content, _) in enumerate(files):
        (tmp_path / str(number)).write_bytes(content)
    paths = [tmp_path / str(number) for number in range(len(files))]
    process = subprocess.run(
        [sys.executable, "-c", LIMITED_DECODING_SCRIPT, *paths], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    for line, (_, expected) in zip(process.stdout.splitlines(), files, strict=True):
        assert line.startswith(expected[0]) and expected[-1] in line
