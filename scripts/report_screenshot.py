"""Make docs/report.png from a measured study. Needs playwright, Pillow and chromium on PATH.

python -m scripts.report_screenshot
"""

import io
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from tests.report.support import FLAGS
from tunekit.report import page

ROOT = Path(__file__).parents[1]
STUDY = ROOT / "studies" / "h100-sxm" / "gemm-4096x4096x4096-bf16.json"
WIDTH = 1240

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    out = Path(folder, "report.html")
    page.write([STUDY], out)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
    tab = browser.new_page(viewport={"width": WIDTH, "height": 900}, device_scale_factor=1.5)
    tab.goto(out.as_uri())
    tab.wait_for_selector("[data-drawn]")
    last = tab.locator("section", has_text="Occupancy staircase").bounding_box()
    clip = {"x": 0, "y": 0, "width": WIDTH, "height": last["y"] + last["height"] + 11}
    shot = tab.screenshot(full_page=True, clip=clip)

# A palette makes it a third of the size.
image = Image.open(io.BytesIO(shot)).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
image.save(ROOT / "docs" / "report.png", optimize=True)
