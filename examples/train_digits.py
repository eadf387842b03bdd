"""Train a small convolutional network on scikit-learn's 8 by 8 digits.

python examples/train_digits.py [--epochs 30] [--backend cpu]
"""

import argparse
import math

import numpy as np
from sklearn.datasets import load_digits

import kernelry as kr

BATCH = 64
KEEP = 0.75  # the share of features that dropout lets through
MOMENTUM = 0.9
PEAK_RATE = 0.08
WEIGHT_SHAPES = {
    "conv1": (3, 3, 1, 16),
    "conv2": (3, 3, 16, 32),
    "hidden": (4 * 4 * 32, 64),
    "output": (64, 10),
}


def load():
    """Images and one-hot labels: four fifths to train on, and the rest held out."""
    digits = load_digits()
    order = np.asarray(kr.random.permutation(kr.random.key(0), len(digits.images)))
    images = (digits.images[order, :, :, None] / 16).astype(np.float32)
    labels = np.eye(10, dtype=np.float32)[digits.target[order]]
    cut = len(images) * 4 // 5
    return (images[:cut], labels[:cut]), (images[cut:], labels[cut:])


def initial_parameters(key):
    keys = kr.random.split(key, len(WEIGHT_SHAPES))
    return {
        name: (
            kr.random.normal(own, shape) * math.sqrt(2 / math.prod(shape[:-1])),
            kr.zeros(shape[-1]),
        )
        for own, (name, shape) in zip(keys, WEIGHT_SHAPES.items(), strict=True)
    }


def logits(parameters, images, key=None):
    """With a key, dropout is on."""
    x = kr.fused.conv2d(images, *parameters["conv1"], padding="same", activation="relu")
    x = kr.fused.conv2d(x, *parameters["conv2"], padding="same", activation="relu")
    x = kr.nn.max_pool(x, 2).reshape(len(images), -1)
    if key is not None:
        x = x * kr.random.bernoulli(key, KEEP, x.shape) / KEEP
    x = kr.fused.matmul(x, *parameters["hidden"], activation="relu")
    return kr.fused.matmul(x, *parameters["output"])


def cross_entropy(parameters, images, labels, key):
    return -kr.sum(labels * kr.nn.log_softmax(logits(parameters, images, key))) / len(images)


@kr.jit
def step(parameters, velocity, key, images, labels, rate):
    """The key is a tensor and the rate a float, so both are traced: one plan serves all steps."""
    key, dropout_key = kr.random.split(key)
    loss, gradients = kr.value_and_grad(cross_entropy)(parameters, images, labels, dropout_key)
    velocity = kr.tree_map(lambda v, g: MOMENTUM * v + g, velocity, gradients)
    parameters = kr.tree_map(lambda p, v: p - rate * v, parameters, velocity)
    return parameters, velocity, key, loss


def rate_at(progress):
    """A linear warm-up over the first tenth of training, under a cosine decay."""
    return PEAK_RATE * min(1.0, 10 * progress) * (1 + math.cos(math.pi * progress)) / 2


def train(images, labels, epochs, seed=0):
    """Yields the parameters and the mean loss after each epoch."""
    key, shuffle_key, weight_key = kr.random.split(kr.random.key(seed), 3)
    parameters = initial_parameters(weight_key)
    velocity = kr.tree_map(kr.zeros_like, parameters)
    steps = len(images) // BATCH
    for epoch in range(epochs):
        shuffle_key, own = kr.random.split(shuffle_key)
        order = np.asarray(kr.random.permutation(own, len(images)))
        total = 0.0
        for i, batch in enumerate(order[: steps * BATCH].reshape(steps, BATCH)):
            rate = rate_at((epoch + (i + 1) / steps) / epochs)
            parameters, velocity, key, loss = step(
                parameters, velocity, key, images[batch], labels[batch], rate
            )
            total += float(loss)
        yield parameters, total / steps


def accuracy(parameters, images, labels):
    guesses = kr.argmax(logits(parameters, images), axis=1)
    return float(np.mean(guesses.numpy() == labels.argmax(axis=1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--backend", default=kr.get_backend())
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    kr.set_backend(options.backend)
    training, held_out = load()
    for epoch, result in enumerate(train(*training, options.epochs), 1):
        parameters, loss = result
        memory = kr.memory()
        print(
            f"epoch {epoch:2}  loss {loss:.4f}  "
            f"memory {memory.num_tensors} tensors, {memory.num_bytes} bytes"
        )
    print(f"held-out accuracy {accuracy(parameters, *held_out):.4f}")


if __name__ == "__main__":
    main()
