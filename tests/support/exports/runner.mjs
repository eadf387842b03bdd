// Arguments: MODULE JOB RELAXED. Runs each call in JOB/calls.json, and prints where the results are.
import fs from "node:fs";
import { pathToFileURL } from "node:url";

const [module, job, relaxed] = process.argv.slice(2);
const ARRAYS = {
  bool: Uint8Array, float16: Uint16Array, float32: Float32Array, float64: Float64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
if (relaxed === "false") WebAssembly.validate = () => false;
const model = await (await import(pathToFileURL(module))).load();
if (String(model.relaxedSimd) !== relaxed) throw new Error("It chose the other kind of SIMD.");

const results = JSON.parse(fs.readFileSync(`${job}/calls.json`)).map((call, i) => {
  const tensor = ([name, dtype, shape, file]) => [
    name,
    { shape, data: new ARRAYS[dtype](new Uint8Array(fs.readFileSync(file)).buffer) },
  ];
  try {
    const outputs = model.run(Object.fromEntries(call.map(tensor)));
    return model.outputs.map(({ name, dtype }, j) => {
      fs.writeFileSync(`${job}/out${i}.${j}`, outputs[name].data);
      return [name, dtype, outputs[name].shape, `${job}/out${i}.${j}`];
    });
  } catch (error) {
    return String(error);
  }
});
console.log(JSON.stringify(results));
