import os
import subprocess
import sys

import pytest

import kernelry as kr
from kernelry_cpu import code_cache


@pytest.fixture
def folder(tmp_path):
    with kr.flags.override(cache_dir=tmp_path):
        yield tmp_path / "kernels"


def test_an_object_is_built_once_for_each_key(folder):
    assert code_cache.cached_object("a", lambda: b"first") == b"first"
    assert code_cache.cached_object("a", lambda: b"second") == b"first"
    assert code_cache.cached_object("b", lambda: b"third") == b"third"
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"?"])
def test_a_damaged_object_is_built_again(folder, damage):
    code_cache.cached_object("a", lambda: b"first")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert code_cache.cached_object("a", lambda: b"second") == b"second"
    assert code_cache.cached_object("a", lambda: b"third") == b"second"


def test_another_generator_does_not_find_old_objects(folder, monkeypatch):
    code_cache.cached_object("a", lambda: b"first")
    monkeypatch.setattr(code_cache, "_generator_version", lambda: b"newer")
    assert code_cache.cached_object("a", lambda: b"second") == b"second"


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    code_cache.cached_object("a", lambda: b"first")
    assert folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o777)
    assert code_cache.cached_object("a", lambda: b"second") == b"second"


def test_an_unusable_or_absent_cache_costs_time_only(tmp_path):
    (tmp_path / "file").touch()
    for cache_dir in ("", tmp_path / "file"):
        with kr.flags.override(cache_dir=cache_dir):
            assert code_cache.cached_object("a", lambda: b"first") == b"first"
            assert code_cache.cached_object("a", lambda: b"second") == b"second"


def test_a_failed_write_leaves_no_file(folder, monkeypatch):
    def full(*paths):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert code_cache.cached_object("a", lambda: b"first") == b"first"
    assert not list(folder.iterdir())


def test_the_oldest_objects_make_room(folder):
    for age, key in enumerate("cba"):
        code_cache.cached_object(key, lambda: bytes(1000))
        newest = max(folder.iterdir(), key=lambda path: path.stat().st_mtime)
        os.utime(newest, (0, 1000 - age))
    code_cache.trim(folder, max_bytes=2500)
    found = [code_cache.cached_object(key, lambda: b"") for key in "cba"]
    assert list(map(len, found)) == [1000, 1000, 0]


def test_a_second_process_compiles_nothing(tmp_path):
    product = "import kernelry as kr; a = kr.ones((99, 99)); assert kr.min(a @ a) == 99"
    no_compiler = "import kernelry_cpu.native_code as n; n.compile_object = None; "
    environment = os.environ | {"KERNELRY_CACHE_DIR": str(tmp_path)}
    for program in (product, no_compiler + product):
        subprocess.run([sys.executable, "-c", program], env=environment, check=True)
