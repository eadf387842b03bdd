// A model exported by kernelry. It needs the .wasm files and weights.bin beside it.
// Its memory holds: the code's data, the stack, expanded weights, weights.bin, and then a call.
const MODEL = __MANIFEST__;

// A module with a relaxed multiply-add, and f(a, b, c): the relaxed dot product 4 * a * b + c.
const RELAXED = new Uint8Array([
  0, 97, 115, 109, 1, 0, 0, 0, 1, 13, 2, 96, 3, 127, 127, 127, 1, 127, 96, 1, 123, 1, 123, 3, 3, 2,
  0, 1, 7, 5, 1, 1, 102, 0, 0, 10, 34, 2, 20, 0, 32, 0, 253, 15, 32, 1, 253, 15, 32, 2, 253, 17,
  253, 147, 2, 253, 27, 0, 11, 11, 0, 32, 0, 32, 0, 32, 0, 253, 133, 2, 11,
]);
const PAGE = 65536;
const aligned = (size) => Math.ceil(size / 64) * 64;
const product = (shape) => shape.reduce((a, b) => a * b, 1);
const quoted = (names) => names.map((name) => JSON.stringify(name)).join(", ");

export async function load({ onProgress, weights, wasm, signal } = {}) {
  const relaxed = hasRelaxedSimd();
  // Spelt out, so that bundlers find the files.
  const ownCode = relaxed
    ? new URL("./__STEM__.relaxed.wasm", import.meta.url)
    : new URL("./__STEM__.wasm", import.meta.url);
  const ownWeights = new URL("./weights.bin", import.meta.url);
  const start = MODEL.stack + MODEL.made;
  const free = aligned(start + MODEL.bytes);
  const memory = new WebAssembly.Memory({ initial: Math.ceil((free + MODEL.loaderArena) / PAGE) + 1 });
  const env = {
    __linear_memory: memory,
    __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, MODEL.stack),
    __indirect_function_table: new WebAssembly.Table({ element: "anyfunc", initial: MODEL.functions }),
  };
  const code = wasm?.(relaxed) ?? ownCode;
  const codeBytes = new Uint8Array(MODEL.codeBytes[+relaxed]);
  const weightBytes = new Uint8Array(memory.buffer, start, MODEL.bytes);
  const total = codeBytes.length + weightBytes.length;
  let loaded = 0;
  const count = (size) => onProgress?.({ loaded: (loaded += size), total });
  const [{ instance }] = await Promise.all([
    read("code", code, codeBytes, count, signal).then(() => WebAssembly.instantiate(codeBytes, { env })),
    read("weights", weights ?? ownWeights, weightBytes, count, signal),
  ]);
  if (MODEL.stamp.some((byte, i) => weightBytes[i] !== byte)) {
    throw new Error(`${described("weights", weights ?? ownWeights)} belongs to another export. Copy the folder again.`);
  }
  // It has no lengths, inputs or outputs, so any address will do for those.
  const status = instance.exports.prepare(start, free, start, start, start);
  if (status) throw new Error(`The weights could not be expanded (error ${status}). Export again.`);
  return {
    inputs: MODEL.inputs.map(({ name, dtype, shape }) => ({ name, dtype, shape: [...shape] })),
    outputs: MODEL.outputs.map(({ name, dtype }) => ({ name, dtype })),
    relaxedSimd: relaxed,
    run: (inputs) => run(instance.exports, memory, start, inputs),
  };
}

// Some engines accept it and get it wrong, as Node 20 does with its experimental flag.
function hasRelaxedSimd() {
  if (!WebAssembly.validate(RELAXED)) return false;
  return new WebAssembly.Instance(new WebAssembly.Module(RELAXED)).exports.f(-3, 5, 1000) === 940;
}

function described(what, source) {
  return isBytes(source) ? `The ${what} given` : `The ${what} file ${source}`;
}

function isBytes(source) {
  return typeof source !== "string" && "byteLength" in source;
}

async function read(what, source, into, count, signal) {
  let size = 0;
  const take = (chunk) => {
    if (size + chunk.length <= into.length) {
      into.set(chunk, size);
      count(chunk.length);
    }
    return (size += chunk.length) <= into.length;
  };
  try {
    for await (const chunk of chunks(source, signal)) if (!take(chunk)) break;
  } catch (cause) {
    if (signal?.aborted) throw cause;
    throw new Error(`${described(what, source)} is missing or cannot be read: ${cause.message}`, { cause });
  }
  if (size !== into.length) {
    const fault = size < into.length ? `truncated, or another file: ${size} bytes` : "too long";
    throw new Error(`${described(what, source)} is ${fault}, where it should have ${into.length}. Copy it again.`);
  }
}

async function* chunks(source, signal) {
  if (isBytes(source)) {
    yield new Uint8Array(source.buffer ?? source, source.byteOffset ?? 0, source.byteLength);
  } else if (globalThis.process?.versions?.node && !/^(https?|data|blob):/.test(source)) {
    // Through a variable, so that bundlers for the web leave it alone.
    const name = "node:fs";
    const fs = await import(/* webpackIgnore: true */ /* @vite-ignore */ name);
    const path = /^file:/.test(source) ? new URL(source) : source;
    yield* fs.createReadStream(path, { highWaterMark: 1 << 22, signal });
  } else {
    const response = await fetch(source, { signal });
    if (!response.ok) throw new Error(`the server answered ${response.status}.`);
    const reader = response.body.getReader();
    for (let part; !(part = await reader.read()).done; ) yield part.value;
  }
}

// Gives each free length's number.
function checked(inputs) {
  const names = MODEL.inputs.map((input) => input.name);
  const takes = `The model takes ${quoted(names) || "no inputs"}.`;
  if (typeof inputs !== "object" || inputs === null || ArrayBuffer.isView(inputs)) {
    throw new TypeError(`Pass an object with a { data, shape } for each input. ${takes}`);
  }
  for (const name of Object.keys(inputs)) {
    if (!names.includes(name)) throw new Error(`There is no input ${quoted([name])}. ${takes}`);
  }
  const lengths = new Map();
  for (const { name, dtype, array, shape: declared } of MODEL.inputs) {
    const input = `The input ${quoted([name])}`;
    if (!Object.hasOwn(inputs, name)) throw new Error(`${input} is missing. ${takes}`);
    const { data, shape } = inputs[name] ?? {};
    const kind = data?.[Symbol.toStringTag];
    const twin = { uint8: "Uint8ClampedArray", float16: "Float16Array" }[dtype] ?? array;
    if (kind !== array && kind !== twin) {
      const given = kind ?? (Array.isArray(data) ? "Array" : typeof data);
      throw new TypeError(`${input} is ${dtype}, so it needs { data, shape } with data of type ${array}, not ${given}.`);
    }
    const fits = (n, axis) =>
      Number.isSafeInteger(n) && n >= 0 && (typeof declared[axis] === "string" || n === declared[axis]);
    if (!Array.isArray(shape) || shape.length !== declared.length || !shape.every(fits)) {
      throw new RangeError(`${input} has the shape [${shape}], but must have [${declared}].`);
    }
    if (product(shape) !== data.length) {
      throw new RangeError(`${input} has ${data.length} elements, but its shape [${shape}] needs ${product(shape)}.`);
    }
    for (const [axis, length] of declared.entries()) {
      if (typeof length !== "string") continue;
      if ((lengths.get(length) ?? shape[axis]) !== shape[axis]) {
        throw new RangeError(`${input} has the shape [${shape}], but ${length} is ${lengths.get(length)} in another.`);
      }
      lengths.set(length, shape[axis]);
    }
  }
  return MODEL.lengths.map((name) => lengths.get(name));
}

function run(code, memory, weights, inputs) {
  const lengths = checked(inputs);
  let end = aligned(weights + MODEL.kept);
  const allocate = (size) => {
    end += aligned(size);
    // Kernels load whole vectors, of which the last may reach past the end.
    const missing = Math.ceil((end + 64 - memory.buffer.byteLength) / PAGE);
    try {
      if (missing > 0) memory.grow(missing);
    } catch (cause) {
      throw new RangeError(`The model needs over ${end} bytes of memory. Use smaller inputs.`, { cause });
    }
    return end - aligned(size);
  };
  const written = (Kind, items) => {
    const address = allocate(items.length * Kind.BYTES_PER_ELEMENT);
    new Kind(memory.buffer, address, items.length).set(items);
    return address;
  };
  const given = written(BigInt64Array, lengths.map(BigInt));
  const arenaBytes = code.arena_bytes(given);
  if (!arenaBytes) {
    const listed = MODEL.lengths.map((name, i) => `${name} = ${lengths[i]}`).join(", ");
    throw new RangeError(`The inputs' shapes are out of the model's range: ${listed}.`);
  }
  const place = allocate(8 * 64);
  const outputs = MODEL.outputs.map(({ name, array }, i) => {
    const rank = code.output_shape(given, i, place);
    const shape = Array.from(new BigInt64Array(memory.buffer, place, rank), Number);
    const Kind = globalThis[array];
    return { name, Kind, shape, address: allocate(product(shape) * Kind.BYTES_PER_ELEMENT) };
  });
  const sources = MODEL.inputs.map(({ name, dtype }) => {
    const { buffer, byteOffset, byteLength } = inputs[name].data;
    const bytes = new Uint8Array(buffer, byteOffset, byteLength);
    return written(Uint8Array, dtype === "bool" ? bytes.map(Math.sign) : bytes);
  });
  const tables = [sources, outputs.map((y) => y.address)].map((x) => written(Uint32Array, x));
  const status = code.run(weights, allocate(arenaBytes), given, ...tables);
  if (status === MODEL.badIndex) {
    throw new RangeError("An index in the inputs, such as a token, is out of range.");
  }
  if (status) throw new Error(`The model failed with error ${status}.`);
  const result = ({ name, Kind, shape, address }) => [
    name,
    { data: new Kind(memory.buffer, address, product(shape)).slice(), shape },
  ];
  return Object.fromEntries(outputs.map(result));
}
