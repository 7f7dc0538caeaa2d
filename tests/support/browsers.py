"""The system's browsers. Playwright drives Chromium, and Mozilla's Marionette drives Firefox."""

import os
import shutil
from contextlib import contextmanager

import pytest


def program(*names):
    """The path of the first of these programs. Without any, CI fails and others skip."""
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"needs {names[0]} on PATH"
        )
    return path


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def tabs_of(name, folder):
    """Yields a function that opens an address in a new tab. Both kinds of tab act alike."""
    if name == "chromium":
        with chromium() as browser:
            yield lambda address: ChromiumTab(browser.new_page(), address)
        return
    from marionette_driver.marionette import Marionette

    path = os.path.realpath(program("firefox-esr", "firefox"))
    places = {"workspace": folder, "gecko_log": os.path.join(folder, "gecko.log")}
    driver = Marionette("127.0.0.1", 0, bin=path, app="fxdesktop", headless=True, **places)
    try:
        driver.start_session()
        yield lambda address: FirefoxTab(driver, address)
    finally:
        driver.cleanup()


class ChromiumTab:
    def __init__(self, page, address):
        self._page, self.goto, self.close = page, page.goto, page.close
        self.evaluate, self.screenshot = page.evaluate, page.screenshot
        self.goto(address)

    def resize(self, width, height):
        self._page.set_viewport_size({"width": width, "height": height})

    def keys(self, *events):
        """Each event is "down" or "up", and a key."""
        for kind, key in events:
            if key.isascii():
                getattr(self._page.keyboard, kind)(key)
            else:  # as on a French keyboard, where é and è are the keys 2 and 7
                event = {"key": key, "code": {"é": "Digit2", "è": "Digit7"}.get(key, "")}
                event |= {"type": "keyDown", "text": key} if kind == "down" else {"type": "keyUp"}
                self._page.context.new_cdp_session(self._page).send("Input.dispatchKeyEvent", event)

    def click(self, x, y, count=1, pause=0):
        self._page.mouse.click(x, y, click_count=count, delay=pause)


class FirefoxTab:
    def __init__(self, driver, address):
        self._marionette, self._first = driver, driver.window_handles[0]
        driver.switch_to_window(self._first)
        self._handle = driver.open("tab")["handle"]
        self.goto(address)

    @property
    def _driver(self):
        self._marionette.switch_to_window(self._handle)
        return self._marionette

    def goto(self, address):
        self._driver.navigate(address)

    def close(self):
        self._driver.close()

    def evaluate(self, expression):
        return self._driver.execute_script(f"return {expression}", sandbox=None)

    def resize(self, width, height):
        across, down = self.evaluate("[outerWidth - innerWidth, outerHeight - innerHeight]")
        self._driver.set_window_rect(width=width + across, height=height + down)

    def screenshot(self):
        return self._driver.screenshot(format="binary", full=False)

    def keys(self, *events):
        from marionette_driver.keys import Keys

        sequence = self._driver.actions.sequence("key", "keyboard")
        for kind, key in events:
            named = key if len(key) == 1 else getattr(Keys, key.upper().removeprefix("ARROW"))
            getattr(sequence, f"key_{kind}")(named)
        sequence.perform()

    def click(self, x, y, count=1, pause=0):
        sequence = self._driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        sequence.pointer_move(round(x), round(y))
        for _ in range(count):
            sequence.pointer_down().pointer_up().pause(pause)
        sequence.perform()
