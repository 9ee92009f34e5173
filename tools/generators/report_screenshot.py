"""Regenerate docs/report.png from a run on the synthetic images. This requires Chromium.

    python -m tools.generators.report_screenshot [RUN]

The screenshot shows the report's summary, its ROC curve and two heatmaps; CSS hides the rest.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageOps

import jbc

SCREENSHOT = Path(__file__).parents[2] / "docs/report.png"
_ABRIDGING_STYLE = """<style>
main { display: grid; grid-template-columns: 2fr 1fr 1fr; column-gap: 1rem; }
main > *, .counts, .case:nth-child(n + 3), .case figcaption { display: none; }
.lead, #model { display: block; }
.lead, #model, .key-metrics { grid-column: 1 / -1; }
.figures { display: contents; }
.figures:has(.case) ~ .figures { display: none; }
#model { margin-top: 1rem; }
.key-metrics div { background: #e8eef6; }  /* Stays distinct from white in a 256-color palette. */
</style>"""


def take_screenshot(run: Path, scratch: Path) -> Image.Image:
    page, screenshot_file = scratch / "page.html", scratch / "page.png"
    page.write_bytes((run / "report.html").read_bytes() + _ABRIDGING_STYLE.encode())
    flags = ["headless", "hide-scrollbars", "disable-background-networking", "disable-lcd-text"]
    flags += [
        "window-size=960,2000",
        f"user-data-dir={scratch}/profile",
        f"screenshot={screenshot_file}",
    ]
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    command = ["chromium", *(f"--{flag}" for flag in flags), page.as_uri()]
    subprocess.run(command, check=True, capture_output=True)
    image = Image.open(screenshot_file).convert("RGB")
    return ImageOps.expand(image.crop(ImageOps.invert(image).getbbox()), 20, "white")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        run = Path(sys.argv[1]) if sys.argv[1:] else jbc.train(out=Path(name, "demo")).folder
        take_screenshot(run, Path(name)).quantize(method=Image.Quantize.FASTOCTREE).save(SCREENSHOT)
    print(f"{SCREENSHOT}: {SCREENSHOT.stat().st_size // 1000} kB")
