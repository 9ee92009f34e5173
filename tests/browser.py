"""The fixture `tab`: Chromium or Firefox with a phone-sized viewport and no external network."""

import os
import shutil
import sys
from pathlib import Path

import pytest

AXE_PATH = Path(sys.prefix, "node_modules/axe-core/axe.min.js")
TIMEOUT_SECONDS = 120
_PHONE_WIDTH_PX = 375
# The candidate names of each browser's executable, and of its WebDriver's.
_EXECUTABLE_NAMES = {
    "chromium": (["chromium"], ["chromedriver"]),
    "firefox": (["firefox-esr", "firefox"], ["geckodriver"]),
}
_CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
)
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
}
_LIST_EXTERNAL_RESOURCES = """
return performance.getEntriesByType("resource")
  .map(entry => entry.name)
  .filter(url => !url.startsWith("data:") && !url.startsWith(location.origin));
"""
_LIST_AXE_VIOLATIONS = """
return axe.run({resultTypes: ["violations"], preload: false}).then(report =>
  report.violations.flatMap(rule => rule.nodes.map(node => `${rule.id}: ${node.target}`)));
"""


class Tab:
    """A wrapper of a Selenium driver, whose methods identify elements by CSS selector."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, url):
        self.driver.get(url)

    def run(self, script, *arguments):
        """Execute the JavaScript function body `script` in the page, and return its result."""
        return self.driver.execute_script(script, *arguments)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def get_text(self, selector="body"):
        return self.run("return document.querySelector(arguments[0]).innerText", selector)

    def wait_for_text(self, selector, expected_text):
        """Poll until the element `selector` contains `expected_text`, or fail on a timeout."""
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.driver, TIMEOUT_SECONDS, poll_frequency=0.05).until(
            lambda _: expected_text in self.get_text(selector),
            f"Timed out waiting for {selector} to contain '{expected_text}'.",
        )

    def resize(self, width_px):
        self.driver.browsing_context.set_viewport(
            self.driver.current_window_handle, {"width": width_px, "height": 800}
        )

    def assert_responsive_and_self_contained(self):
        """Assert that the page has no horizontal overflow, and loaded no cross-origin resource."""
        root = "document.documentElement"
        assert self.run(f"return {root}.scrollWidth <= {root}.clientWidth")
        assert not self.run(_LIST_EXTERNAL_RESOURCES)

    def find_accessibility_violations(self):
        """Return the violations of WCAG 2 and of axe-core's best practices, as "rule: element"."""
        if not AXE_PATH.exists():
            pytest.skip(f"axe-core is not installed: npm install --prefix {sys.prefix} axe-core")
        return self.run(f"{AXE_PATH.read_text(encoding='utf-8')};{_LIST_AXE_VIOLATIONS}")


def _find_executable(names):
    """Return the path of the first of `names` that is on PATH, or None."""
    return next(filter(None, map(shutil.which, names)), None)


@pytest.fixture(scope="module", params=_EXECUTABLE_NAMES)
def browser(request):
    """Start each installed browser once per test module."""
    from selenium import webdriver

    browser_path, driver_path = map(_find_executable, _EXECUTABLE_NAMES[request.param])
    if not (browser_path and driver_path):
        pytest.skip(f"{request.param} or its driver is not installed")
    if request.param == "chromium":
        driver_class, service_class = webdriver.Chrome, webdriver.ChromeService
        options = webdriver.ChromeOptions()
        for flag in _CHROMIUM_FLAGS:
            options.add_argument(flag)
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            options.add_argument("--no-sandbox")
    else:
        driver_class, service_class = webdriver.Firefox, webdriver.FirefoxService
        options = webdriver.FirefoxOptions()
        options.add_argument("-headless")
        options.preferences.update(_FIREFOX_PREFERENCES)
    options.enable_bidi = True
    # With explicit paths for both executables, Selenium downloads nothing and sends no telemetry.
    options.binary_location = browser_path
    with driver_class(options=options, service=service_class(driver_path)) as driver:
        driver.set_script_timeout(TIMEOUT_SECONDS)
        yield Tab(driver)


@pytest.fixture
def tab(browser):
    browser.resize(_PHONE_WIDTH_PX)
    return browser
