"""Headless Chromium, which asks nothing of the network."""

import os
import shutil
from contextlib import contextmanager, suppress

import pytest
from selenium import webdriver
from selenium.common import ElementClickInterceptedException, StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


@contextmanager
def chromium(folder):
    """Downloads land in `folder`. Any error in a page fails the test."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser or not (driver := shutil.which("chromedriver")):
        pytest.skip("chromium and its driver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in (*FLAGS, f"--user-data-dir={folder / 'profile'}", "--window-size=1200,900"):
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(folder)})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as page:
        yield page
        assert [entry for entry in page.get_log("browser") if entry["source"] != "network"] == []


def wait_for(page, condition):
    return WebDriverWait(page, 30, 0.05).until(lambda _: condition())


def texts(page, selector):
    """In one go, as a page may draw itself again at any time."""
    script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.innerText)"
    return [text.strip() for text in page.execute_script(script, selector)]


def shows(page, text):
    wait_for(page, lambda: text in texts(page, "body")[0])


def click(page, text):
    """On the control that begins so, in the topmost dialog if there is one."""
    script = """
        const scope = [...document.querySelectorAll("dialog")].at(-1) ?? document;
        const found = [...scope.querySelectorAll("button:enabled, a, label, summary")].find((it) =>
            it.offsetParent && (it.ariaLabel ?? it.innerText).trim().startsWith(arguments[0]));
        found?.scrollIntoView({ block: "center" });
        return found;
    """

    def clicked():
        with suppress(StaleElementReferenceException, ElementClickInterceptedException):
            return (found := page.execute_script(script, text)) and not found.click()

    wait_for(page, clicked)


def press(page, text):
    """By the keyboard alone."""
    for _ in range(300):
        ActionChains(page).send_keys(Keys.TAB).perform()
        if page.execute_script("return document.activeElement.innerText").startswith(text):
            return ActionChains(page).send_keys(Keys.ENTER).perform()
    raise AssertionError(f"No key leads to {text!r}.")


def as_on_a_phone(page):
    screen = {"width": 375, "height": 740, "deviceScaleFactor": 1, "mobile": False}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)


def overflow(page, also=".matrix .scroll"):
    """The most pixels by which the page, or such a part of it, is too wide."""
    script = """return Math.max(...[...document.querySelectorAll(`html, ${arguments[0]}`)]
        .map((each) => each.scrollWidth - each.clientWidth))"""
    return page.execute_script(script, also)
