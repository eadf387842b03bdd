"""Opening a page in a real, headless browser, which can reach nothing but this machine."""

import json
import os
import queue
import signal
import subprocess
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from support.requirements import program

BROWSERS = ("chromium", "firefox-esr")
_CHROMIUM = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_FIREFOX = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
}


@contextmanager
def served(folder):
    """A plain static server's address, and a queue of the JSON that is posted to it."""
    posted = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            posted.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), lambda *x: Handler(*x, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", posted
        finally:
            server.shutdown()


def report_of(browser, address, profile):
    """What the page posts to the address that follows its `#`."""
    command = [program(browser, browser), "--headless"]
    profile.mkdir()
    if browser == "chromium":
        command += [*_CHROMIUM, f"--user-data-dir={profile}"]
        # It does not start as root with its sandbox.
        command += ["--no-sandbox"] * (os.geteuid() == 0)
    else:
        lines = (f'user_pref("{key}", {json.dumps(x)});\n' for key, x in _FIREFOX.items())
        (profile / "user.js").write_text("".join(lines))
        command += ["--no-remote", "--profile", profile]
    with served(profile) as (inbox, posted):
        settings = {"env": os.environ | {"HOME": str(profile)}, "start_new_session": True}
        with subprocess.Popen([*command, f"{address}#{inbox}"], **settings) as process:
            try:
                return posted.get(timeout=120)
            finally:
                os.killpg(process.pid, signal.SIGKILL)
