"""Write small synthetic slides in each supported format, for tests."""

import io
import struct

import numpy as np
import tifffile
from PIL import Image

BACKGROUND_COLOUR, PHOTOGRAPH_COLOUR = (240, 239, 241), (0, 255, 0)


def create_tissue_image(width, height, boxes, seed=0):
    """Return a slide background with random pink and purple tissue in each of `boxes`."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", (width, height), BACKGROUND_COLOUR)
    for left, top, right, bottom in boxes:
        weights = rng.random(((bottom - top) // 16, (right - left) // 16, 1))
        colours = np.uint8(weights * (225, 150, 195) + (1 - weights) * (150, 85, 165))
        size = right - left, bottom - top
        image.paste(Image.fromarray(colours).resize(size, Image.Resampling.BILINEAR), (left, top))
    return image


def write_tiff_slide(path, image, downsamples=(1, 4), aperio_metadata=None, mpp=0, subifds=False):
    """Write `image` as a tiled TIFF with one level for each of `downsamples`.

    With `aperio_metadata`, which is appended to the description, the file is an Aperio slide with a
    label and a macro image.
    """
    options = {"photometric": "rgb", "metadata": None}
    if mpp:
        options |= {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(path) as writer:
        for level, downsample in enumerate(downsamples):
            writer.write(
                np.asarray(image.reduce(downsample)),
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 95},
                subifds=len(downsamples) - 1 if subifds and not level else None,
                subfiletype=int(level > 0 and aperio_metadata is None),
                description=None
                if aperio_metadata is None
                else f"Aperio Image Library\nbuilt{aperio_metadata}",
                **options,
            )
        for image_type, name in ((1, "label"), (9, "macro")) if aperio_metadata is not None else ():
            photograph = np.full(
                (image.height // 8, image.width // 8, 3), PHOTOGRAPH_COLOUR, np.uint8
            )
            writer.write(
                photograph, subfiletype=image_type, description=f"Aperio\n{name}", **options
            )
    return path


def write_dicom_slide(directory, image, mpp, series="1.2.3"):
    """Write a label and two levels. Return the path of the finest level, which sorts last."""
    from pydicom import Dataset, FileMetaDataset, uid

    directory.mkdir(exist_ok=True)
    label = Image.new("RGB", (256, 256), PHOTOGRAPH_COLOUR)
    images = ("LABEL", label), ("VOLUME", image.reduce(2)), ("VOLUME", image)
    for number, (image_type, level_image) in enumerate(images):
        file, measures, shared = Dataset(), Dataset(), Dataset()
        file.file_meta = FileMetaDataset()
        file.SOPClassUID, file.SeriesInstanceUID = uid.VLWholeSlideMicroscopyImageStorage, series
        file.SOPInstanceUID = f"{series}.{number}"
        corners = [
            (x, y)
            for y in range(0, level_image.height, 256)
            for x in range(0, level_image.width, 256)
        ]
        frames = np.stack([level_image.crop((x, y, x + 256, y + 256)) for x, y in corners])
        file.set_pixel_data(frames, "RGB", 8, generate_instance_uid=False)
        file.NumberOfFrames, file.ImageType = (
            len(frames),
            ["ORIGINAL", "PRIMARY", image_type, "NONE"],
        )
        file.TotalPixelMatrixColumns, file.TotalPixelMatrixRows = level_image.size
        file.DimensionOrganizationType = "TILED_FULL"
        measures.PixelSpacing = [mpp / 1000 * image.width / level_image.width] * 2
        shared.PixelMeasuresSequence = [measures]
        file.SharedFunctionalGroupsSequence = [shared]
        file.save_as(path := directory / f"{series}-{number}.dcm", enforce_file_format=True)
    return path


def write_mirax_slide(path, image, mpp, is_unscanned):
    """Write a MIRAX slide of 256-pixel tiles, omitting those for which `is_unscanned(x, y)`."""
    (directory := path.with_suffix("")).mkdir()
    Image.new("RGB", (64, 64), PHOTOGRAPH_COLOUR).save(path, "JPEG")
    column_count, row_count, data, entries = (
        image.width // 256,
        image.height // 256,
        io.BytesIO(),
        [],
    )
    for index in range(column_count * row_count):
        left, top, start = index % column_count * 256, index // column_count * 256, data.tell()
        if not is_unscanned(left, top):
            image.crop((left, top, left + 256, top + 256)).save(data, "JPEG", quality=95)
            entries += [index, start, data.tell() - start, 0]
    (directory / "Data0000.dat").write_bytes(data.getvalue())
    # The index holds the version, the slide id, and pointers to the tile list of the only level.
    numbers = [15, 0, 19, 0, 27, len(entries) // 4, 0, *entries]
    (directory / "Index.dat").write_bytes(b"01.02id" + struct.pack(f"<{len(numbers)}i", *numbers))
    (directory / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_VERSION=01.03\nSLIDE_ID=id\nIMAGENUMBER_X={column_count}\n"
        f"IMAGENUMBER_Y={row_count}\nOBJECTIVE_MAGNIFICATION=20\nCameraImageDivisionsPerSide=1\n"
        "[HIERARCHICAL]\nHIER_COUNT=1\nNONHIER_COUNT=0\nINDEXFILE=Index.dat\n"
        "HIER_0_NAME=Slide zoom level\nHIER_0_COUNT=1\nHIER_0_VAL_0_SECTION=LEVEL\n"
        "[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        f"[LEVEL]\nOVERLAP_X=0\nOVERLAP_Y=0\nMICROMETER_PER_PIXEL_X={mpp}\n"
        f"MICROMETER_PER_PIXEL_Y={mpp}\nIMAGE_FORMAT=JPEG\nIMAGE_FILL_COLOR_BGR=16777215\n"
        "DIGITIZER_WIDTH=256\nDIGITIZER_HEIGHT=256\nIMAGE_CONCAT_FACTOR=0\n"
    )
    return path


def corrupt_tiles(path, tile_indices, level=0):
    """Overwrite the `tile_indices` of `level` with zeros in the TIFF file at `path`."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[level]
        segments = np.column_stack([page.dataoffsets, page.databytecounts])[tile_indices]
    with path.open("r+b") as file:
        for start, count in segments:
            file.seek(start)
            file.write(bytes(count))
    return path
