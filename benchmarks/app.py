"""How quickly the web app shows a large collection, in a real browser. Prints one table.

    python benchmarks/app.py [--images 10000] [--classes 200] [--set KEY=VALUE]

The pictures are made up. A view's time does not depend on their size in the encoder, which is small
here so that teaching them takes minutes. It needs chromium and its driver.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import tppr
from tppr.cli.options import given_settings

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from browser import chromium

PICTURES = "[...document.querySelectorAll('main img')].slice(0, 4)"
DRAWN = f"{PICTURES}.length && {PICTURES}.every((each) => each.naturalWidth)"


def write_pictures(file: Path, images: int, classes: int) -> None:
    stream = np.random.default_rng(0)
    patterns = stream.integers(40, 216, (classes, 4, 4, 3))
    with zipfile.ZipFile(file, "w") as archive:
        for number in range(images):
            pixels = patterns[number % classes] + stream.normal(0, 25, (4, 4, 3))
            picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize((240, 180))
            with archive.open(f"class {number % classes}/{number}.jpg", "w") as member:
                picture.save(member, "JPEG")


def steps(page, link: str, pictures: Path) -> Iterator[tuple[str, float]]:
    def seconds(action: Callable[[], object], until: str) -> float:
        started = time.monotonic()
        action()
        while not page.execute_script(f"return Boolean({until})"):
            time.sleep(0.02)
        return time.monotonic() - started

    def anew(tab: str) -> Callable[[], None]:
        page.get("about:blank")
        return lambda: page.get(f"{link}#{tab}")

    def drop() -> None:
        page.find_element("id", "to-review").send_keys(str(pictures))

    seconds(anew("Review"), "byId('to-review')")
    yield "From the drop to the first pictures", (first := seconds(drop, DRAWN))
    page.get("about:blank")
    rest = seconds(anew("Try"), "store.state && !store.isBusy && !store.state.unjudged")
    yield "To the last verdict", first + rest
    yield "Loading the page at Model", seconds(anew("Model"), "document.querySelector('tbody')")
    yield "Loading the page at Review", seconds(anew("Review"), DRAWN)
    for view, until in {"unsure": DRAWN, "confusions": "document.querySelector('tbody')"}.items():
        yield f"Opening the view '{view}'", seconds(page.find_element("id", view).click, until)
    page.find_element("id", "wrong").click()
    accept = page.find_element("css selector", "figure option:not(:checked)")
    yield "A correction", seconds(accept.click, "document.querySelector('.changed')")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--classes", type=int, default=200)
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        write_pictures(pictures := work / "pictures.zip", given.images, given.classes)
        settings = {"image_size": 28} | given_settings(given.set)
        tppr.learn(work / "model", pictures, preset="fast", settings=settings)
        command = [sys.executable, "-m", "tppr", "app", work / "model", "--no-browser"]
        with (log := work / "log").open("w") as errors:
            app = subprocess.Popen(command, stderr=errors)
        try:
            while not (link := re.search(r"http://\S+", log.read_text())):
                assert app.poll() is None, log.read_text()
                time.sleep(0.2)
            with chromium(work) as page:
                print("| Step | Seconds |\n| --- | --- |")
                for step, seconds in steps(page, link[0], pictures):
                    print(f"| {step} | {seconds:.2f} |", flush=True)
        finally:
            app.terminate()
            app.wait()


if __name__ == "__main__":
    main()
