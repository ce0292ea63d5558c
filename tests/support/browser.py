"""Headless Chromium, and the app's server on loopback."""

import re
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager

import pytest

from tests.support.cli_runner import COMMAND, build_subprocess_env

INJECTED_MARKUP = "</script><!--<img src=x onerror=console.error(1)><b id=planted>$data ${x} &amp; \u2028'\""
_LOOPBACK_ONLY_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


@contextmanager
def launch_chromium():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_LOOPBACK_ONLY_FLAGS)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as instance:
        yield instance


@contextmanager
def serve_app(page, routes):
    """Serve `page` and `routes` on a thread of this process, and yield the server's URL."""
    from rlds_builders.viewer.server import AppServer

    server = AppServer(page, routes)
    thread = threading.Thread(target=server.run_until_stopped)
    thread.start()
    try:
        yield server.url
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def serve_app_in_subprocess(*arguments):
    """Run the command with `arguments` and yield the URL that it prints. It must exit cleanly on SIGINT."""
    popen_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], env=build_subprocess_env(), **popen_options) as process:
        try:
            urls = (match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
            yield next(urls, None) or pytest.fail(process.stderr.read())
        finally:
            process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=60)
    assert (process.returncode, stderr) == (0, "")
