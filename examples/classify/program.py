"""Make a C program that classifies a raw image, and run it on a photo. It needs `cc` and Linux.

python examples/classify/program.py PHOTO
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import resnet
from PIL import Image, ImageOps

import kernelry as kr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photo", type=Path)
parser.add_argument("--folder", type=Path, help="keep the program and its files here")
options = parser.parse_args()
if not shutil.which("cc"):
    parser.error("there is no cc. Install a C compiler, such as gcc.")
try:
    photo = ImageOps.exif_transpose(Image.open(options.photo)).convert("RGBA")
except OSError as error:
    parser.error(f"cannot read the photo: {error}")
photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert("RGB")

with tempfile.TemporaryDirectory() as scratch:
    folder, source = options.folder or Path(scratch), Path(__file__).resolve().parent / "classify.c"
    kr.export(resnet.traced(), folder, target="native")
    labels = ",\n".join(map(json.dumps, resnet.labels()))
    (folder / "labels.h").write_text(f"static const char *const LABELS[] = {{{labels}}};\n")
    (folder / "photo.rgb").write_bytes(ImageOps.fit(photo, (resnet.SIDE, resnet.SIDE)).tobytes())
    subprocess.run(["cc", "-I.", "-o", "classify", source, "model.o"], cwd=folder, check=True)
    parser.exit(subprocess.call(["./classify", "weights.bin", "photo.rgb"], cwd=folder))
