import errno
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest

import kernelry as kr
from kernelry_cpu.native import loader
from kernelry_cpu.runtime import code_cache
from kernelry_cpu.simd.runner import ThreadedRunner
from kernelry_cpu.simd.targets import AVX2, WASM
from support.layer_cases import CASES, lowered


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


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_an_object_that_others_can_write_to_is_not_trusted(folder):
    code_cache.cached_object("a", lambda: b"first")
    (path,) = folder.iterdir()
    assert path.stat().st_mode & 0o077 == 0
    path.chmod(0o666)
    assert code_cache.cached_object("a", lambda: b"second") == b"second"


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    code_cache.cached_object("a", lambda: b"first")
    # Permissions would not stop root.
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    assert code_cache.cached_object("a", lambda: b"second") == b"first"
    assert code_cache.cached_object("b", lambda: b"third") == b"third"


def test_the_limit_always_holds_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setattr(code_cache, "MAX_BYTES", 16 * 4500)
    code_cache.cached_object("in use", lambda: b"first")
    for i in range(200):
        for path in folder.iterdir():  # the clock's ticks are coarse
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert code_cache.cached_object("in use", lambda: b"second") == b"first"
        code_cache.cached_object(str(i), lambda: bytes(1000))
        assert code_cache.cached_object(str(i), lambda: b"") == bytes(1000)
        assert sum(path.stat().st_size for path in folder.iterdir()) <= code_cache.MAX_BYTES


def test_writers_that_race_and_trim_get_whole_objects(folder, monkeypatch):
    monkeypatch.setattr(code_cache, "MAX_BYTES", 16 * 30_000)

    def writer(_):
        with kr.flags.override(cache_dir=folder.parent):
            for i in range(100):
                code = bytes([i]) * 20_000
                assert code_cache.cached_object(str(i), lambda code=code: code) == code

    with ThreadPoolExecutor(8) as writers:
        list(writers.map(writer, range(8)))


def test_every_file_of_the_package_counts_towards_the_generator_version(tmp_path):
    package = shutil.copytree(Path(code_cache.__file__).parents[1], tmp_path / "package")
    seen = [code_cache._digest_of_sources(package)]
    assert code_cache._generator_version().startswith(seen[0])
    for name in ("native/loader.py", "simd/vectors.py", "kernels/products/gemm.py"):
        (package / name).write_text((package / name).read_text() + "#")
        seen.append(code_cache._digest_of_sources(package))
    assert len(set(seen)) == 4


def test_a_kernel_s_key_decides_its_source_and_holds_no_address(rng):
    sources = {}
    for make, target in product(CASES.values(), (AVX2, WASM)):
        for step in lowered(make(rng), target)[1].steps:
            source = step.kernel.source()
            assert sources.setdefault(repr(step.kernel), source) == source
    assert not [key for key in sources if " at 0x" in key or "..." in key]


def test_another_processor_does_not_find_this_one_s_code(folder, monkeypatch):
    runner, host = ThreadedRunner(loader.host_target()), loader._host()
    for machine in (host, host._replace(features=host.features[1:])):
        monkeypatch.setattr(loader, "_machine_for", lambda target, machine=machine: machine)
        loader.Code(runner)
    assert len(list(folder.iterdir())) == 2


def test_a_second_process_compiles_nothing(tmp_path):
    product = "import kernelry as kr; a = kr.ones((99, 99)); assert kr.min(a @ a) == 99"
    no_compiler = "import kernelry_cpu.native.loader as n; n.compile_object = None; "
    environment = os.environ | {"KERNELRY_CACHE_DIR": str(tmp_path)}
    for program in (product, no_compiler + product):
        subprocess.run([sys.executable, "-c", program], env=environment, check=True)
