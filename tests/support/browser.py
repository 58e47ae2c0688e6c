"""Headless Chromium that can reach nothing but loopback."""

import os
import shutil
import time
from contextlib import contextmanager

import pytest
from selenium import webdriver

DESKTOP, PHONE = (1360, 900), (360, 740)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium(profile):
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    # Given the driver's path, Selenium does not start its manager, which downloads drivers and reports usage.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as page:
        resize(page, *DESKTOP)
        yield page


def resize(page, width, height):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def open(self, api, fragment=""):
        self.browser.get("about:blank")
        self.browser.get_log("browser")
        self.browser.get(f"{api.base_url}{fragment}")

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map((it) => it.innerText)", selector)

    def rows(self, table):
        """Each row's text, by the column's title."""
        script = """
            const row = (it) => Object.fromEntries([...it.cells].map((cell) => [cell.dataset.title, cell.innerText]));
            return [...document.querySelectorAll(`${arguments[0]} tbody tr`)].map(row)
        """
        return self.run(script, table)

    def shows(self, selector, *parts):
        """Waits for one element that has all the parts."""
        deadline = time.monotonic() + 30
        while not any(all(part in text for part in parts) for text in self.texts(selector)):
            assert time.monotonic() < deadline, f"{selector} shows {self.texts(selector)}, in {self.texts('body')}"
            time.sleep(0.03)

    def loads(self):
        """Waits until each part of the page has its content, or has failed."""
        self.until("return !document.querySelector('.status.loading, .status.slow')")

    def until(self, script):
        deadline = time.monotonic() + 30
        while not self.run(script):
            assert time.monotonic() < deadline, f"{script}, in {self.texts('body')}"
            time.sleep(0.03)

    def go(self, fragment):
        """Within the page, as a link does."""
        wait = "addEventListener('hashchange', () => arguments[1](), {once: true}); location.hash = arguments[0]"
        self.browser.execute_async_script(wait, fragment)
        self.loads()

    @contextmanager
    def on_a_phone(self):
        resize(self.browser, *PHONE)
        try:
            yield
        finally:
            resize(self.browser, *DESKTOP)

    def click(self, selector):
        self.run("document.querySelector(arguments[0]).click()", selector)

    def look_up(self, text):
        box = self.browser.find_element("name", "query")
        box.clear()
        box.send_keys(text + "\n")

    def refresh_now(self):
        self.run("document.dispatchEvent(new Event('visibilitychange'))")
