"""Debian's Chromium, headless and with a fresh profile."""

import contextlib
import os
import tempfile
from pathlib import Path

import tools
from selenium import webdriver
from selenium.common import JavascriptException
from selenium.webdriver.support.wait import WebDriverWait

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server", "--hide-scrollbars"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def chromium():
    root = tools.unpacked(
        "chromium", "chromium", "chromium-common", "chromium-driver", "fonts-inter", "fonts-dejavu-core"
    )
    folders = ("usr/lib/*-linux-gnu", "lib/*-linux-gnu", "usr/lib/*/pulseaudio", "usr/lib/chromium")
    libraries = os.pathsep.join(str(each) for pattern in folders for each in root.glob(pattern))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        (fonts := Path(home, "fonts.conf")).write_text(
            f"<fontconfig><dir>{root}/usr/share/fonts</dir><dir>/usr/share/fonts</dir><cachedir>{home}</cachedir>"
            "<alias><family>monospace</family><prefer><family>DejaVu Sans Mono</family></prefer></alias>"
            '<match><edit name="family" mode="append"><string>Inter</string></edit></match></fontconfig>'
        )
        options = webdriver.ChromeOptions()
        options.binary_location = str(root / "usr/lib/chromium/chromium")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        options.add_experimental_option("prefs", {"download.default_directory": home})
        for flag in (*FLAGS, f"--user-data-dir={home}/profile", *(() if os.getuid() else ["--no-sandbox"])):
            options.add_argument(flag)
        environment = os.environ | {"LD_LIBRARY_PATH": libraries, "HOME": home, "FONTCONFIG_FILE": str(fonts)}
        with webdriver.Chrome(
            options, webdriver.ChromeService(str(root / "usr/bin/chromedriver"), env=environment)
        ) as browser:
            browser.set_window_size(1320, 900)
            yield browser


def shown(browser, selector):
    read = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent.trim())"
    return browser.execute_script(read, selector)


def figure(browser, key):
    return shown(browser, f"#{key} .value")[0]


def follow(browser, selector):
    """In the page itself, since a refresh could replace the link between finding it and the click."""
    browser.execute_script("window.isOld = true; document.querySelector(arguments[0]).click()", selector)
    wait_for_next_page(browser)


def wait_for_next_page(browser):
    is_new = "return !window.isOld && document.readyState == 'complete'"
    WebDriverWait(browser, 60, 0.02, [JavascriptException]).until(lambda _: browser.execute_script(is_new))
