"""Runs inside a sandbox: opens pages in headless Chromium, uses them as a person would, and writes down what it saw.

It imports nothing of k3lab, and judges nothing. The job comes on stdin, and the visits go to the file that it names.
"""

import base64
import json
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from playwright.sync_api import Browser, Error, Page, Route, sync_playwright

Json = dict[str, Any]

ORIGIN = "http://localhost"  # Nothing listens there: `serve` answers. A page at a file: URL could open other files.
LONGEST_TEXT, MOST_ERRORS = 2000, 10
SETTLED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
AFRESH = "localStorage.clear(); sessionStorage.clear()"


def main() -> None:
    job, visits = json.load(sys.stdin), []

    def finish() -> None:
        Path(job["output"]).write_text(json.dumps(visits))
        os._exit(0)  # The browser ends with the sandbox, and a hung page would not let it close.

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        sys.exit("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"], timeout=0)
        for html in job["pages"]:
            visits.append({"errors": [], "elements": {}, "screenshot": "", "trials": []})
            watchdog = threading.Timer(job["seconds"], lambda: (complain(visits[-1], "the page hangs"), finish()))
            try:
                visit(browser, html, job, visits[-1], watchdog)
            except Error as error:
                complain(visits[-1], error.message)
            watchdog.cancel()
        finish()


def visit(browser: Browser, html: str | None, job: Json, seen: Json, watchdog: threading.Timer) -> None:
    """Without `html`, the page is the workspace's. It is looked at once, after the job's `steps`."""
    context = browser.new_context(viewport=job["window"], accept_downloads=False, service_workers="block")
    context.set_default_timeout(0)
    context.route("**/*", lambda route: serve(route, html, Path(job["folder"]), seen))
    context.add_init_script(AFRESH)
    page = context.new_page()
    page.on("pageerror", lambda error: complain(seen, error.message))
    watchdog.start()
    use(page, job["file"], job["steps"])
    seen["elements"] = {name: describe(page, name) for name in job["ids"]}
    seen["screenshot"] = base64.b64encode(page.screenshot(animations="disabled")).decode()
    seen["trials"] = [use(page, job["file"], steps) for steps in job["trials"]]
    context.close()


def serve(route: Route, html: str | None, folder: Path, seen: Json) -> None:
    url = route.request.url
    if html is not None:
        route.fulfill(body=html, content_type="text/html")
    elif url.startswith(f"{ORIGIN}/") and (file := inside(folder, unquote(urlsplit(url).path))):
        route.fulfill(path=file)
    else:
        complain(seen, f"cannot load {url.removeprefix(f'{ORIGIN}/')}")
        route.abort()


def inside(folder: Path, path: str) -> Path | None:
    """A regular file that is in the folder once links are followed."""
    try:
        file = (folder / path.lstrip("/")).resolve(strict=True)
    except (OSError, RuntimeError, ValueError):  # missing, a loop of links, a null byte
        return None
    return file if file.is_relative_to(folder) and file.is_file() and os.access(file, os.R_OK) else None


def use(page: Page, file: str, steps: list[str]) -> list[str | None]:
    """What `out` shows in a fresh page, and after each step. It ends early at an element that cannot be seen."""
    page.goto(f"{ORIGIN}/{file}")
    page.evaluate(SETTLED)
    shown = [text(page, "#out")]
    for step in steps:
        verb, name, typed = [*step.split(" ", 2), ""][:3]
        if not (box := box_of(page, f"#{name}")):
            break
        # The mouse, and not the element's own click(): a button that is covered or outside the window does nothing.
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        if verb == "type":
            page.keyboard.press("Control+A")
            page.keyboard.press("Backspace")
            page.keyboard.type(typed)
        page.evaluate(SETTLED)
        shown.append(text(page, "#out"))
    return shown


def describe(page: Page, name: str) -> Json | None:
    if not (box := box_of(page, f"#{name}")):
        return None
    tag = ascii(page.locator(f"#{name}").first.evaluate("element => element.localName")).strip("'")[:20]
    return {"tag": tag, "text": text(page, f"#{name}"), "box": [box[key] for key in ("x", "y", "width", "height")]}


def box_of(page: Page, selector: str) -> Any:
    element = page.locator(selector).first
    return element.bounding_box() if element.is_visible() else None


def text(page: Page, selector: str) -> str | None:
    element = page.locator(selector).first
    return " ".join(element.inner_text().split())[:LONGEST_TEXT] if element.is_visible() else None


def complain(seen: Json, message: str) -> None:
    line = message.partition("\n")[0][:200].encode(errors="replace").decode()  # JavaScript allows half a character.
    if line not in seen["errors"] and len(seen["errors"]) < MOST_ERRORS:
        seen["errors"].append(line)


if __name__ == "__main__":
    main()
