"""Flags, their environment variables, and the default number of threads."""

import pytest

import kernelry as kr
from kernelry.engine.processors import usable_cores
from support.fresh_process import output_of


def test_overrides_nest_and_end():
    made_earlier = kr.flags.override(fallback="warn")
    with kr.flags.override(num_threads=7), made_earlier:
        with pytest.raises(KeyError), kr.flags.override(num_threads=9):
            raise KeyError
        assert (kr.flags.num_threads, kr.flags.fallback) == (7, "warn")
    assert kr.flags.fallback == "allow"


def test_setting_a_flag_changes_routes_already_cached(npu):
    kr.negative(1.0)
    kr.flags.fallback = "error"
    try:
        with pytest.raises(kr.KernelNotFoundError):
            kr.negative(1.0)
    finally:
        kr.flags.fallback = "allow"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("num_thread", 1, "'num_thread'.*Did you mean 'num_threads'.*strict"),
        ("num_threads", 0, "num_threads: 0.*at least 1"),
        ("num_threads", 1.5, "1.5.*whole number"),
        ("num_threads", True, "True.*whole number"),
        ("strict", "no", "'no'.*True or False"),
        ("fallback", "raise", "'raise'.*allow, warn, error"),
    ],
)
def test_an_unknown_name_or_a_bad_value_is_an_error(name, value, words):
    with pytest.raises(kr.KernelryError, match=words):
        setattr(kr.flags, name, value)
    with pytest.raises(kr.KernelryError, match=words):
        kr.flags.override(**{name: value})


@pytest.mark.parametrize(("name", "default"), [("strict", 3), ("override", 1), ("a_list", [])])
def test_bad_definitions(name, default):
    with pytest.raises(kr.KernelryError, match=name):
        kr.flags.define(name, default, "")


def test_flags_come_from_the_environment():
    code = "from kernelry import flags; print(flags.num_threads, flags.strict, flags.fallback)"
    given = {"KERNELRY_NUM_THREADS": "3", "KERNELRY_STRICT": "on", "KERNELRY_FALLBACK": "warn"}
    assert output_of(code, **given) == "3 True warn"


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("KERNELRY_STRIKT", "1", "Did you mean 'strict'"),
        ("KERNELRY_NUM_THREADS", "many", "'many' from KERNELRY_NUM_THREADS"),
    ],
)
def test_a_bad_variable_stops_a_backend_from_starting(
    make_backend, monkeypatch, variable, value, words
):
    make_backend()
    monkeypatch.setenv(variable, value)
    with pytest.raises(kr.KernelryError, match=words):
        kr.set_backend("npu")


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_a_cpu_quota_caps_the_cores(tmp_path, files, limited):
    unlimited = usable_cores(tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == (1 if limited else unlimited)
