"""Make a web page that classifies a photo, and serve it until Ctrl-C.

python examples/classify/page.py [--host 0.0.0.0, for a phone on your network]
"""

import argparse
import json
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import resnet

import kernelry as kr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", type=Path, help="keep the files here, for any static server")
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
options = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch, suppress(KeyboardInterrupt):
    folder = options.folder or Path(scratch)
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    try:
        server = ThreadingHTTPServer((options.host, options.port), handler)
    except OSError as error:
        parser.error(f"cannot listen there: {error.strerror}. Choose another --port or --host.")
    kr.export(resnet.traced(), folder, target="wasm", quantize="float16")
    (folder / "labels.json").write_text(json.dumps(resnet.labels()))
    for name in ("index.html", "worker.js"):
        shutil.copy(Path(__file__).with_name(name), folder)
    print(f"Open http://{options.host}:{server.server_port}/", flush=True)
    with server:
        server.serve_forever()
