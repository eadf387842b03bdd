// Runs one model on one thread, once for each line of standard input.
// Arguments: PEER MODEL JOB. JOB is JSON: {inputs: {name: {shape, dtype, file}}, outputs: {name:
// file}}. Outputs are float32. It first prints its version, and the milliseconds to a first result.
const fs = require("node:fs");
const path = require("node:path");
const readline = require("node:readline");

const ARRAYS = { float32: Float32Array, int64: BigInt64Array };

// Each peer gives its version, and a function from {name: {shape, values}} to {name: values}.
const PEERS = {
  async export(folder) {
    const model = await (await import(path.join(folder, "model.mjs"))).load();
    const tensor = (x) => ({ data: x.values, shape: x.shape });
    const run = (inputs) => each(model.run(each(inputs, tensor)), (y) => y.data);
    return [model.relaxedSimd ? "relaxed SIMD" : "plain SIMD", run];
  },

  async "onnxruntime-web"(model) {
    const ort = require("onnxruntime-web");
    ort.env.wasm.numThreads = 1;
    const session = await ort.InferenceSession.create(fs.readFileSync(model));
    const run = async (inputs) => {
      const feeds = each(inputs, (x) => new ort.Tensor(x.dtype, x.values, x.shape));
      return each(await session.run(feeds), (y) => y.data);
    };
    return [ort.env.versions.web, run];
  },

  async "tfjs-backend-wasm"(folder, outputs) {
    const tf = require("@tensorflow/tfjs");
    const wasm = require("@tensorflow/tfjs-backend-wasm");
    tf.enableProdMode();
    tf.env().set("WASM_HAS_MULTITHREAD_SUPPORT", false);
    const started = (await tf.setBackend("wasm")) && (await tf.env().getAsync("WASM_HAS_SIMD_SUPPORT"));
    if (!started) throw new Error("TF.js's wasm backend did not start with SIMD.");
    const read = (name) => fs.readFileSync(path.join(folder, name));
    const weights = async (groups) => [
      groups.flatMap((group) => group.weights),
      new Uint8Array(Buffer.concat(groups.flatMap((group) => group.paths).map(read))).buffer,
    ];
    const load = () => tf.io.getModelArtifactsForJSON(JSON.parse(read("model.json")), weights);
    const model = await tf.loadGraphModel({ load });
    const run = (inputs) => {
      const feeds = each(inputs, (x) => tf.tensor(x.values, x.shape));
      const results = [model.execute(feeds, outputs)].flat();
      const values = Object.fromEntries(outputs.map((name, i) => [name, results[i].dataSync()]));
      tf.dispose([feeds, results]);
      return values;
    };
    return [wasm.version_wasm, run];
  },
};

function each(object, change) {
  return Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));
}

async function main([peer, model, text]) {
  const job = JSON.parse(text);
  const inputs = each(job.inputs, ({ shape, dtype, file }) => ({
    shape,
    dtype,
    values: new ARRAYS[dtype](new Uint8Array(fs.readFileSync(file)).buffer),
  }));
  const start = performance.now();
  const [version, run] = await PEERS[peer](model, Object.keys(job.outputs));
  const results = await run(inputs);
  const first = performance.now() - start;
  for (const [name, file] of Object.entries(job.outputs)) fs.writeFileSync(file, results[name]);
  console.log(`${peer} ${version}, Node ${process.version}\n${first}`);
  for await (const _ of readline.createInterface({ input: process.stdin })) {
    await run(inputs);
    console.log("done");
  }
}

main(process.argv.slice(2));
