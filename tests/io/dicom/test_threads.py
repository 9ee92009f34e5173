import subprocess
import sys
import time

import numpy as np
import pydicom
from PIL import Image
from pydicom import uid

from jbc.io.frames import Frame
from jbc.io.images import open_image
from jbc.runtime.threads import map_in_threads
from tests.dicom_files import encode_dicom

VALUES = np.arange(256, dtype=np.uint8).reshape(16, 16)
CONCURRENT_DECODING_SCRIPT = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from jbc.io.images import decode_image

files = 2 * sorted(Path(sys.argv[1]).iterdir())
start = threading.Barrier(len(files))

def is_decoded_correctly(file):
    start.wait()
    return decode_image(file).image.convert("L").tobytes() == bytes(range(256))

sys.setswitchinterval(1e-5)
print(set(ThreadPoolExecutor(len(files)).map(is_decoded_correctly, files)))
"""


def test_decode_image_is_thread_safe_on_first_use(tmp_path):
    for suffix in ("png", "tif", "bmp", "pgm", "webp"):
        Image.fromarray(VALUES).save(tmp_path / f"plain.{suffix}", lossless=True)
    image_16_bit = Image.fromarray(VALUES * np.uint16(257))
    image_16_bit.save(tmp_path / "deep.png")
    image_16_bit.save(tmp_path / "deep.tif", compression="tiff_lzw")
    (tmp_path / "plain.dcm").write_bytes(encode_dicom(VALUES))
    (tmp_path / "packed.dcm").write_bytes(encode_dicom(VALUES, syntax=uid.RLELossless))
    command = [sys.executable, "-c", CONCURRENT_DECODING_SCRIPT, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (process.stdout, process.stderr) == ("{True}\n", "")


def test_threads_do_not_share_partially_parsed_header(tmp_path, monkeypatch):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [256, 0, 8])
    table.add_new("LUTData", "OW", np.arange(255, -1, -1, dtype="<u2").tobytes())
    frames, implicit = np.stack([VALUES] * 4), uid.ImplicitVRLittleEndian
    (file := tmp_path / "a").write_bytes(
        encode_dicom(frames, syntax=implicit, VOILUTSequence=[table])
    )
    resolve_vr = pydicom.filewriter.correct_ambiguous_vr_element

    def resolve_vr_with_delay(*arguments):
        time.sleep(0.2)
        return resolve_vr(*arguments)

    def read_frame(number):
        time.sleep(0.05 * number)
        return np.asarray(open_image(Frame(file, number)))[..., 0]

    monkeypatch.setattr(pydicom.filewriter, "correct_ambiguous_vr_element", resolve_vr_with_delay)
    assert (
        np.stack([*map_in_threads(read_frame, range(1, 5), min_workers=4)]) == 255 - frames
    ).all()
