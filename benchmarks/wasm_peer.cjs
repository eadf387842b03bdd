// Runs one model in onnxruntime-web on one thread, once for each line of standard input.
// Arguments: MODEL INPUT_NAME SHAPE INPUT_FILE OUTPUT_FILE
const fs = require("node:fs");
const readline = require("node:readline");
const ort = require("onnxruntime-web");

async function main([model, name, shape, inputFile, outputFile]) {
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(fs.readFileSync(model));
  const values = new Float32Array(new Uint8Array(fs.readFileSync(inputFile)).buffer);
  const feeds = { [name]: new ort.Tensor("float32", values, JSON.parse(shape)) };
  fs.writeFileSync(outputFile, (await session.run(feeds))[session.outputNames[0]].data);
  console.log(`onnxruntime-web ${ort.env.versions.web}, Node ${process.version}`);
  for await (const _ of readline.createInterface({ input: process.stdin })) {
    await session.run(feeds);
    console.log("done");
  }
}

main(process.argv.slice(2));
