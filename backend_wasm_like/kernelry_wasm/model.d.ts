// A model exported by kernelry.

/** Elements in row-major order. */
export interface Tensor<Data> {
  data: Data;
  shape: number[];
}

export interface Inputs {
__INPUTS__}

export interface Outputs {
__OUTPUTS__}

export interface Model {
  /** In a shape, a free length stands as its name. */
  readonly inputs: { name: string; dtype: string; shape: (number | string)[] }[];
  readonly outputs: { name: string; dtype: string }[];
  /** Whether this engine has relaxed SIMD, whose last bits may differ between machines. */
  readonly relaxedSimd: boolean;
  /** Blocks until the outputs are ready. They are new arrays. */
  run(inputs: Inputs): Outputs;
}

/** An address, a path under Node, or a file's contents. */
export type Source = string | URL | ArrayBuffer | ArrayBufferView;

export interface Options {
  /** Called as the files arrive, with counts of bytes. */
  onProgress?: (progress: { loaded: number; total: number }) => void;
  /** In place of the weights.bin beside the module. */
  weights?: Source;
  /** In place of the .wasm beside the module, or of the .relaxed.wasm if `relaxed`. */
  wasm?: (relaxed: boolean) => Source;
  signal?: AbortSignal;
}

export function load(options?: Options): Promise<Model>;
