// Runs graph models in TF.js. Arguments: BACKEND JOBS.json
// A job is {folder, inputs: {name: {shape, dtype, data}}, outputs}, with data in base64. Its
// result, {name: tensor} in the same form or else an error's text, goes to JOBS.json.out.
// Where outputs is null, `predict` takes the inputs in order, and results are named by position.
const fs = require("node:fs");
const path = require("node:path");
const tf = require("@tensorflow/tfjs");

const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array, complex64: Float32Array };

function load(folder) {
  const document = JSON.parse(fs.readFileSync(path.join(folder, "model.json")));
  const weights = async (manifest) => [
    manifest.flatMap((group) => group.weights),
    new Uint8Array(
      Buffer.concat(manifest.flatMap((g) => g.paths).map((p) => fs.readFileSync(path.join(folder, p)))),
    ).buffer,
  ];
  return tf.loadGraphModel({ load: () => tf.io.getModelArtifactsForJSON(document, weights) });
}

function decoded({ shape, dtype, data }) {
  return tf.tensor(new ARRAYS[dtype](new Uint8Array(Buffer.from(data, "base64")).buffer), shape, dtype);
}

function encoded(tensor) {
  if (!tensor.shape.every(Number.isInteger)) throw new Error(`a result has shape ${tensor.shape}`);
  const data = Buffer.from(ARRAYS[tensor.dtype].from(tensor.dataSync()).buffer).toString("base64");
  return { shape: tensor.shape, dtype: tensor.dtype, data };
}

async function run({ folder, inputs, outputs }) {
  const model = await load(folder);
  if (outputs === null) {
    return { ...[model.predict(Object.values(inputs).map(decoded))].flat().map(encoded) };
  }
  const feeds = Object.fromEntries(Object.entries(inputs).map(([name, x]) => [name, decoded(x)]));
  const results = [await model.executeAsync(feeds, outputs)].flat();
  return Object.fromEntries(outputs.map((name, i) => [name, encoded(results[i])]));
}

async function main([backend, file]) {
  tf.enableProdMode();
  console.warn = () => {}; // it advises against executeAsync, once for each model
  if (backend === "wasm") require("@tensorflow/tfjs-backend-wasm");
  if (!(await tf.setBackend(backend))) throw new Error(`${backend} did not start`);
  const results = [];
  for (const job of JSON.parse(fs.readFileSync(file))) results.push(await run(job).catch(String));
  fs.writeFileSync(`${file}.out`, JSON.stringify(results));
}

main(process.argv.slice(2));
