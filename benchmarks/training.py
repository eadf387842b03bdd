"""A jitted training step of examples/train_digits.py beside the same step in PyTorch."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import kernelry as kr
from timing import interleave, processor, require_agreement

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import train_digits as example

RATE = 0.01


class Ours:
    def __init__(self, parameters, images, labels):
        self.state = parameters, kr.tree_map(kr.zeros_like, parameters), kr.random.key(1)
        self.batch = kr.asarray(images), kr.asarray(labels)

    def step(self, rate=RATE):
        *self.state, loss = example.step(*self.state, *self.batch, rate)
        return float(loss)

    def next_mask(self, shape):
        return kr.random.bernoulli(kr.random.split(self.state[2])[1], example.KEEP, shape)

    def weights(self):
        return [x.numpy() for pair in self.state[0].values() for x in pair]


class Theirs:
    """In channels-last layout, PyTorch's faster one, with its fused optimizer."""

    def __init__(self, parameters, images, labels):
        def leaf(x):
            x = torch.from_numpy(np.array(x))
            if x.ndim == 4:
                x = x.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
            return x.requires_grad_()

        self.leaves = [leaf(x) for pair in parameters.values() for x in pair]
        self.optimizer = torch.optim.SGD(self.leaves, RATE, example.MOMENTUM, fused=True)
        self.images = torch.from_numpy(images).permute(0, 3, 1, 2)
        self.labels = torch.from_numpy(labels.argmax(axis=1))

    def step(self, mask=None):
        w1, b1, w2, b2, w3, b3, w4, b4 = self.leaves
        x = functional.conv2d(self.images, w1, b1, padding=1).relu_()
        x = functional.conv2d(x, w2, b2, padding=1).relu_()
        x = functional.max_pool2d(x, 2).permute(0, 2, 3, 1).flatten(1)
        x = functional.dropout(x, 1 - example.KEEP) if mask is None else x * mask / example.KEEP
        x = torch.addmm(b3, x, w3).relu_()
        loss = functional.cross_entropy(torch.addmm(b4, x, w4), self.labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def weights(self):
        return [(x.permute(2, 3, 1, 0) if x.ndim == 4 else x).detach().numpy() for x in self.leaves]


def compare(batch, threads, seconds):
    kr.flags.num_threads = threads
    torch.set_num_threads(threads)
    images, labels = (array[:batch] for array in example.load()[0])
    parameters = example.initial_parameters(kr.random.key(0))
    ours, theirs = Ours(parameters, images, labels), Theirs(parameters, images, labels)
    for _ in range(3):
        mask = ours.next_mask((batch, example.WEIGHT_SHAPES["hidden"][0]))
        require_agreement("loss", ours.step(), theirs.step(torch.from_numpy(np.array(mask))))
    for mine, other in zip(ours.weights(), theirs.weights(), strict=True):
        require_agreement("weights", mine, other, 1e-3)
    timings = interleave({"kernelry": ours.step, "PyTorch": theirs.step}, seconds, pause=0.02)
    medians = (f"{timings.median(name) * 1e3:9.2f}" for name in timings.rounds)
    print(f"{batch:5} {threads:7}", *medians, f"{timings.ratio('kernelry', 'PyTorch'):6.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[example.BATCH, 512])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, kr.flags.num_threads])
    parser.add_argument("--seconds", type=float, default=3.0)
    options = parser.parse_args()
    print(f"{processor()}; PyTorch {torch.__version__}; milliseconds a step")
    print("batch threads  kernelry   PyTorch  ratio")
    for batch in options.batches:
        for threads in dict.fromkeys(options.threads):
            compare(batch, threads, options.seconds)


if __name__ == "__main__":
    main()
