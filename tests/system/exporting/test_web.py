"""The module that an export for the web gives, as JavaScript uses it."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import kernelry as kr
from support.exports import tokens
from support.exports.browsers import report_of, served
from support.npm import installed
from support.oracles import assert_close
from support.requirements import program

pytestmark = pytest.mark.wasm
TOOLS = ("typescript@5.9.3", "webpack@5.102.1", "webpack-cli@6.0.1")
IDS = f"{{ data: BigInt64Array.from({tokens.IDS.ravel().tolist()}, BigInt), shape: [2, 7] }}"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    kr.export(tokens.model(), folder := tmp_path_factory.mktemp("web") / "out", target="wasm")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "a folder é")


def node(folder, *arguments):
    command = [program("node", "nodejs"), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def result_of(folder, body):
    """What the body of an async function returns, or the text of what it throws."""
    (folder / "main.mjs").write_text(
        f"""import fs from "node:fs";
        import {{ load }} from "./model.mjs";
        const ids = {IDS};
        console.log(JSON.stringify(await (async () => {{ {body} }})().catch(String)));"""
    )
    return json.loads(node(folder, "main.mjs"))


def assert_right(values):
    assert_close(np.float32(values), tokens.expected().ravel())


def test_loading_reports_its_progress(folder):
    seen = result_of(folder, "const s = []; await load({ onProgress: x => s.push(x) }); return s;")
    loaded = [each["loaded"] for each in seen]
    assert loaded == sorted(loaded)
    assert loaded[-1] == seen[0]["total"] > (folder / "weights.bin").stat().st_size


def test_results_outlive_later_calls_and_errors(folder):
    body = """const model = await load({ weights: fs.readFileSync("weights.bin") });
        const { y } = model.run({ ids });
        const many = { data: new BigInt64Array(20000), shape: [2, 10000] };
        model.run({ ids: many });
        many.data[7] = 50n;
        try { model.run({ ids: many }); } catch {}
        return [y, model.run({ ids }).y].map(({ data }) => [...data]);"""
    for values in result_of(folder, body):
        assert_right(values)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("{ tokens: ids }", 'no input "tokens". The model takes "ids"'),
        ("{}", '"ids" is missing'),
        ("ids.data", "Pass an object"),
        ("{ ids: { ...ids, data: new Int32Array(14) } }", "BigInt64Array, not Int32Array"),
        ("{ ids: { ...ids, shape: [7, 2] } }", "shape [7,2], but must have [2,n]"),
        ("{ ids: { ...ids, shape: [2, 8] } }", "14 elements, but its shape [2,8] needs 16"),
        ("{ ids: { ...ids, data: ids.data.fill(-51n) } }", "out of range"),
    ],
)
def test_a_wrong_input_is_named(folder, inputs, message):
    assert message in result_of(folder, f"(await load()).run({inputs});")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "is missing"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data + b" ", "is too long"),
        (lambda data: data[::-1], "belongs to another export"),
    ],
)
def test_bad_weights_are_named(folder, change, message):
    data = (file := folder / "weights.bin").read_bytes()
    file.write_bytes(change(data)) if change else file.unlink()
    with served(folder) as (address, _):
        for options in ("", f"{{ weights: '{address}weights.bin' }}"):
            assert f"weights.bin {message}" in result_of(folder, f"await load({options});")


def test_an_engine_with_a_wrong_relaxed_dot_gets_the_plain_code(folder):
    body = """WebAssembly.validate = () => true;
        WebAssembly.Module = class {};
        WebAssembly.Instance = class { exports = { f: (a, b) => 8 * a * b } };
        return (await load()).relaxedSimd;"""
    assert result_of(folder, body) is False


@pytest.mark.download
def test_a_typed_program_runs_through_a_bundler(folder, tmp_path):
    tools = installed("bundler", TOOLS)
    (folder / "main.mts").write_text(
        f"""import {{ load }} from "./model.mjs";
        const model = await load();
        const y: Float32Array = model.run({{ ids: {IDS} }}).y.data;
        // @ts-expect-error
        () => model.run({{ ids: {{ data: y, shape: [2, 7] }} }});
        const body = JSON.stringify([...y]);
        fetch(location.hash.slice(1), {{ method: "POST", mode: "no-cors", body }});"""
    )
    node(folder, tools / "typescript/bin/tsc", "--strict", "--module", "nodenext", "main.mts")
    webpack = (tools / "webpack-cli/bin/cli.js", "--mode=production", "--fail-on-warnings")
    node(folder, *webpack, "./main.mjs")
    (folder / "dist" / "index.html").write_text('<script src="main.js"></script>')
    with served(folder / "dist") as (address, _):
        assert_right(report_of("chromium", address, tmp_path / "profile"))
