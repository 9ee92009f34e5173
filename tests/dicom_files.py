"""Encode arrays as DICOM files, for tests."""

import io

from pydicom import Dataset, FileMetaDataset, config, uid
from pydicom.encaps import encapsulate


def encode_dicom(values, photometric="MONOCHROME2", bits=None, syntax=None, encoded=None, **tags):
    """Return the content of a DICOM file with the pixel `values`.

    `encoded` holds compressed frames that replace the pixel data, and `tags` override any other
    attribute.
    """
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
    bits_stored = bits or 8 * values.itemsize
    dataset.set_pixel_data(values, photometric, bits_stored, generate_instance_uid=False)
    if syntax == uid.RLELossless and not encoded:
        dataset.compress(syntax, encoding_plugin="pydicom", generate_instance_uid=False)
    elif syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    if encoded:
        dataset.PixelData = encapsulate([bytes(frame) for frame in encoded])
        dataset["PixelData"].VR = "OB"
    stream = io.BytesIO()
    with config.disable_value_validation():
        dataset.update(tags)
        dataset.save_as(stream, enforce_file_format=True)
    return stream.getvalue()
