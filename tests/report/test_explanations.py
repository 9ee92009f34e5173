"""The example images and heatmaps in a report."""

import numpy as np
from PIL import Image

import jbc
from jbc.data.builtin import write_synthetic_images


def test_report_withholds_images_with_possible_text_and_warns_of_shortcut(
    images, small_config, tmp_path
):
    run = jbc.train(images, small_config, out=tmp_path / "run")
    # The labels are swapped to force misclassifications, and the malignant images are enlarged.
    write_synthetic_images(
        tmp_path / "source", patient_count=16, images_per_patient=1, size_px=64, seed=5
    )
    for number, path in enumerate(sorted((tmp_path / "source").rglob("*.png"))):
        label = "benign" if path.parts[-3] == "malignant" else "malignant"
        pixels = np.array(Image.open(path).resize((64 + 8 * (label == "malignant"),) * 2))
        directory = tmp_path / "data" / label / f"patient{number}"
        directory.mkdir(parents=True)
        Image.fromarray(pixels).save(directory / "a.png")

    for includes_images in (False, True):
        settings = {"data.burnt_in_pictures": includes_images}
        output_directory = tmp_path / str(includes_images)
        results = jbc.evaluate(
            run.folder, tmp_path / "data", out=output_directory, settings=settings, noise=()
        )
        report = (output_directory / "report.html").read_text()
        examples = results.details["mistakes"] + results.details["successes"]
        assert examples and all(bool(example["image"]) == includes_images for example in examples)
        # An image without a predicted class has no heatmap.
        figure_count = sum(includes_images + bool(example["predicted"]) for example in examples)
        assert (
            len(list(output_directory.rglob("*.jpg")))
            == report.count("data:image/jpeg")
            == figure_count
        )
        assert ("may be burnt into the pixels" in report) != includes_images
        for heatmap_path in output_directory.glob("figures/*-heat.jpg"):
            # Without the image, the first cell of the 8×8 grid has one colour.
            corner = np.asarray(Image.open(heatmap_path).convert("L"))[:60, :60]
            assert (np.ptp(corner) > 4) == includes_images
    for text in (report, results.summary()):
        assert "Warning: Image size is a confounder" in text
