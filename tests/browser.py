"""Headless Chromium, driven through its debugging pipe."""

import base64
import io
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import wait_until

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
FLAGS = (
    "--headless --remote-debugging-pipe --disable-background-networking --disable-component-update --no-first-run "
    "--disable-dev-shm-usage --use-angle=swiftshader --enable-unsafe-swiftshader --hide-scrollbars"
)


class Page:
    def __init__(self, process):
        self._process, self._unread, self._session, self.events = process, b"", {}, []
        target = self.send("Target.createTarget", url="about:blank")["targetId"]
        self._session = {"sessionId": self.send("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]}
        for domain in ("Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")
        self.send("Network.emulateNetworkConditions", offline=True, latency=0, downloadThroughput=0, uploadThroughput=0)

    def send(self, method, **params):
        self._process.stdin.write(json.dumps({"id": 1, "method": method, "params": params} | self._session).encode())
        self._process.stdin.write(b"\0")
        while True:
            while b"\0" not in self._unread:
                more = self._process.stdout.read(2**20)
                assert more, "Chromium has ended"
                self._unread += more
            text, _, self._unread = self._unread.partition(b"\0")
            if "id" in (message := json.loads(text)):
                assert "result" in message, message
                return message["result"]
            self.events.append(message)

    def value(self, expression):
        answer = self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def open(self, path, size=(1200, 1400)):
        self.send(
            "Emulation.setDeviceMetricsOverride", width=size[0], height=size[1], deviceScaleFactor=1, mobile=False
        )
        self.send("Page.navigate", url=Path(path).absolute().as_uri())
        drawn = "[...document.querySelectorAll('iframe')].every(f => f.contentDocument.querySelector('[data-drawn]'))"
        ready = f"location.protocol == 'file:' && document.readyState == 'complete' && {drawn}"
        wait_until(lambda: self.value(ready), lambda: self.complaints, 60)

    @property
    def complaints(self):
        """Exceptions, errors in the console, and requests for anything that is not in the file."""
        found = []
        for event in self.events:
            kind, about = event["method"], event["params"]
            fetched = kind == "Network.requestWillBeSent" and about["type"] != "Document"
            if (
                kind == "Runtime.exceptionThrown"
                or (kind == "Log.entryAdded" and about["entry"]["level"] == "error")
                or (fetched and not about["request"]["url"].startswith(("data:", "blob:")))
            ):
                found.append(about)
        return found

    def drag(self, start, end):
        for kind, (x, y) in (("mousePressed", start), ("mouseMoved", end), ("mouseReleased", end)):
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", buttons=1, clickCount=1)

    def click(self, point):
        self.drag(point, point)

    def scroll(self, point, pixels):
        self.send("Input.dispatchMouseEvent", type="mouseWheel", x=point[0], y=point[1], deltaX=0, deltaY=pixels)

    def screenshot(self):
        data = base64.b64decode(self.send("Page.captureScreenshot")["data"])
        return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


@contextmanager
def browser():
    # Chromium refuses its sandbox to root, as in a container. It reads descriptor 3 and writes to 4.
    flags = FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        words = [
            "sh",
            "-c",
            'exec "$@" 3<&0 4>&1 >/dev/null 2>&1',
            "sh",
            CHROMIUM,
            *flags,
            f"--user-data-dir={profile}",
        ]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
            try:
                yield Page(process)
            finally:
                process.terminate()
