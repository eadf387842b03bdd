// Loads the model, and answers each photo's pixels with its five likeliest classes.
import { load } from "./model.mjs";

const fail = (error) => postMessage({ error: error.message });
const ready = Promise.all([
  load({ onProgress: (progress) => postMessage({ progress }) }),
  fetch("labels.json").then((response) => response.json()),
]);
ready.then(() => postMessage({ ready: true }), fail);

async function classify(pixels) {
  const [model, labels] = await ready;
  const start = performance.now();
  const { probabilities } = model.run({ pixels });
  const milliseconds = performance.now() - start;
  const classes = labels.map((label, i) => ({ label, probability: probabilities.data[i] }));
  const top = classes.sort((a, b) => b.probability - a.probability).slice(0, 5);
  postMessage({ top, milliseconds });
}

onmessage = ({ data }) => classify(data).catch(fail);
