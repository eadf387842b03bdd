"""Gzipped files, as downloads and archives leave them."""

import gzip
import io
import pickle
import tarfile

import numpy as np
import pytest

import kernelry as kr
from support.requirements import require_symbolic_links
from support.tfjs.graph_models import node, write

W = np.float32([2, 3, 4, 5])
FILES = ("model.json", "first", "second")


def model_of(folder, entries, *shards):
    """Its output is the weight `w`."""
    paths = FILES[1 : len(shards) + 1]
    write(folder, [node("w", "Const")], weightsManifest=[{"paths": paths, "weights": entries}])
    for path, data in zip(paths, shards, strict=True):
        (folder / path).write_bytes(data)
    return folder


def floats(folder):
    entries = [{"name": "w", "shape": [4], "dtype": "float32"}]
    return model_of(folder, entries, W.tobytes()[:6], W.tobytes()[6:])


def levels(folder, count, *shards):
    quantization = {"dtype": "uint8", "scale": 1, "min": 0}
    entry = {"name": "w", "shape": [count], "dtype": "int32", "quantization": quantization}
    return model_of(folder, [entry], *shards)


def pack(file, suffix=""):
    data = file.read_bytes()
    file.unlink()
    with gzip.open(f"{file}{suffix}", "wb") as stream:
        stream.write(data)


def weights(source):
    return kr.load(source).run({})["w"].tolist()


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("names", [FILES, FILES[:1], FILES[1:], FILES[2:]])
def test_any_of_the_files_may_be_gzipped(tmp_path, names, suffix):
    floats(tmp_path)
    for name in names:
        pack(tmp_path / name, suffix)
    (file,) = tmp_path.glob("model.json*")
    assert weights(tmp_path) == weights(file) == W.tolist()
    assert pickle.loads(pickle.dumps(kr.load(tmp_path))).run({})["w"].tolist() == W.tolist()


def test_a_plain_file_comes_before_its_gzipped_form(tmp_path):
    floats(tmp_path)
    for name in FILES:
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(b"stale"))
    assert weights(tmp_path) == W.tolist()


def test_a_gzipped_shard_may_hold_strings(tmp_path):
    entries = [{"name": k, "shape": [1], "dtype": t} for k, t in (("s", "string"), ("w", "bool"))]
    assert weights(model_of(tmp_path, entries, gzip.compress(b"\2\0\0\0ab\1"))) == [True]


@pytest.mark.parametrize("data", [b"\x1f\x8b\x08\x00plain", gzip.compress(b"ab", mtime=0)])
def test_plain_weights_may_look_like_gzip(tmp_path, data):
    assert weights(levels(tmp_path, len(data), data)) == list(data)


def test_such_weights_may_lie_beside_a_gzipped_shard(tmp_path):
    data = b"\x1f\x8b\x08\x00plain"
    assert weights(levels(tmp_path, 11, data, gzip.compress(b"ab"))) == list(data + b"ab")


def test_a_shard_is_unpacked_even_if_gzip_left_its_size_the_same(tmp_path):
    data = next(b"a" * n for n in range(99) if len(gzip.compress(b"a" * n)) == n)
    assert weights(levels(tmp_path, len(data), gzip.compress(data))) == list(data)


@pytest.mark.parametrize(
    ("message", "name", "changed"),
    [
        ("it is gzipped, but was cut off", "model.json", lambda data: data[:-9]),
        ("it is gzipped, and holds no model.json", "model.json", gzip.compress),
        ("'first' is gzipped, but was cut off", "first", lambda data: data[:-9]),
        ("'first' is gzipped, .*CRC", "first", lambda data: data[:-8] + bytes(4) + data[-4:]),
        ("'first' is gzipped twice", "first", gzip.compress),
        ("more than the 16 bytes", "first", lambda _: gzip.compress(bytes(1 << 20)) * 1000),
        ("too short: 11 bytes", "first", lambda _: gzip.compress(b"a")),
        ("more than 256 MiB", "model.json", lambda _: gzip.compress(b"[" * (1 << 20)) * 9999),
    ],
)
def test_a_bad_gzipped_file_is_refused(tmp_path, message, name, changed):
    file = floats(tmp_path) / name
    file.write_bytes(changed(gzip.compress(file.read_bytes())))
    with pytest.raises(kr.ModelError, match=message):
        kr.load(tmp_path)


def test_a_gzipped_shard_outside_the_folder_is_not_read(tmp_path):
    require_symbolic_links()
    folder = floats(tmp_path / "model")
    pack((folder / "first").rename(tmp_path / "first"), ".gz")
    (folder / "first.gz").symlink_to(tmp_path / "first.gz")
    with pytest.raises(kr.ModelError, match="outside the model's folder"):
        kr.load(folder)


def test_a_gzipped_onnx_file_is_refused_with_the_fix():
    with pytest.raises(kr.ModelError, match=r"gzipped.*unpack it with gunzip"):
        kr.load(gzip.compress(b"\x08\x09\x42\x02\x10\x12"))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_an_archive_is_refused_with_the_fix(tmp_path, mode, format):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode, format=format) as archive:
        archive.add(floats(tmp_path), "model")
    with pytest.raises(kr.ModelError, match=r"tar archive\. Unpack it with tar -xf"):
        kr.load(stream.getvalue())


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_saving_replaces_a_gzipped_model_json_and_spares_a_model_json_gz(tmp_path, suffix):
    target = tmp_path / "target"
    kr.load(floats(tmp_path / "old")).save(target)
    for file in list(target.iterdir()):
        pack(file, suffix)
    kr.load(levels(tmp_path / "new", 4, b"abcd")).save(target)
    assert weights(target) == list(b"abcd")
    assert [weights(file) for file in target.glob("*.json.gz")] == [W.tolist()] * bool(suffix)
    assert len(list(target.glob("*.bin"))) == 1
