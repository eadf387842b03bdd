import math
from collections import Counter

import numpy as np
import pytest

import kernelry as kr

SEED = 2**100 + 12345
DRAWS = {
    "split": lambda key: kr.random.split(key, 3),
    "uniform": lambda key: kr.random.uniform(key, (3, 67), minval=-0.3, maxval=1.7),
    "normal": lambda key: kr.random.normal(key, (3, 67)),
    "bernoulli": lambda key: kr.random.bernoulli(key, 0.3, (3, 67)),
    "randint": lambda key: kr.random.randint(key, (3, 67), -5, 5),
    "permutation": lambda key: kr.random.permutation(key, np.arange(67, dtype="f")),
}


def philox(seed, use, count):
    """Words of Philox 4x64-10 in Python's integers, which no NumPy version can change."""
    words, mask = [], 2**64 - 1
    for block in range(1, count // 4 + 2):
        x, key = [block, 0, 0, use], [seed & mask, seed >> 64]
        for _ in range(10):
            low, high = 0xD2E7470EE14C6C93 * x[0], 0xCA5A826395121157 * x[2]
            x = [high >> 64 ^ x[1] ^ key[0], high & mask, low >> 64 ^ x[3] ^ key[1], low & mask]
            key = [(key[0] + 0x9E3779B97F4A7C15) & mask, (key[1] + 0xBB67AE8584CAA73B) & mask]
        words += x
    return words[:count]


def halves(words):
    return [half for word in words for half in (word % 2**32, word >> 32)]


def test_every_draw_follows_from_philox():
    key = kr.random.key(SEED)
    assert kr.random.split(key).flatten().tolist() == halves(philox(SEED, 0, 4))
    assert kr.random.uniform(key, 10).tolist() == [
        (half >> 8) / 2**24 for half in halves(philox(SEED, 1, 5))
    ]
    pairs = zip(halves(philox(SEED, 1, 5)), halves(philox(SEED, 5, 5)), strict=True)
    assert kr.random.uniform(key, 10, kr.float64).tolist() == [
        (high << 21 | low >> 11) / 2**53 for high, low in pairs
    ]
    assert kr.random.randint(key, 9, -3, 7).tolist() == [w % 10 - 3 for w in philox(SEED, 3, 9)]
    words = philox(SEED, 4, 9)
    assert kr.random.permutation(key, 9).tolist() == sorted(range(9), key=words.__getitem__)
    fractions = [(word >> 11) / 2**53 for word in philox(SEED, 2, 2000)]
    want = [
        math.sqrt(-2 * math.log(1 - u)) * math.sin((v - 0.5) * math.pi)
        for u, v in zip(fractions[::2], fractions[1::2], strict=True)
    ]
    np.testing.assert_allclose(kr.random.normal(key, 1000, kr.float64).numpy(), want, rtol=2e-15)


@pytest.mark.parametrize("name", DRAWS)
def test_a_key_gives_the_same_bits_everywhere_and_jit_does_not_freeze_them(backend, name):
    keys, jitted = [kr.random.key(seed) for seed in (1, 2)], kr.jit(DRAWS[name])
    with kr.use_backend("reference"):
        want = [DRAWS[name](key).numpy().tobytes() for key in keys]
    assert want[0] != want[1]
    for draw in (DRAWS[name], jitted):
        assert [draw(key).numpy().tobytes() for key in keys] == want


def distance(sample, distribution):
    """Kolmogorov and Smirnov's statistic, which exceeds 1.95 one time in a thousand."""
    ordered = np.sort(sample.numpy().astype(np.float64))
    shares = (np.arange(len(ordered)) + 0.5) / len(ordered)
    return np.abs(distribution(ordered) - shares).max() * math.sqrt(len(ordered))


@pytest.mark.parametrize("dtype", [kr.float16, kr.float32, kr.float64])
def test_distributions(dtype):
    key = kr.random.key(0)
    normal, uniform = kr.random.normal(key, 100_000, dtype), kr.random.uniform(key, 100_000, dtype)
    assert normal.dtype == uniform.dtype == dtype
    assert distance(normal, np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)) < 1.95
    assert distance(uniform, lambda x: x) < 1.95
    assert distance(kr.random.uniform(key, 100_000, dtype, -2, 6), lambda x: (x + 2) / 8) < 1.95
    assert abs(np.corrcoef(normal.numpy(), uniform.numpy())[0, 1]) < 0.012
    assert uniform.max() < 1


def test_rounding_never_reaches_maxval():
    found = kr.random.uniform(kr.random.key(0), 1000, kr.float16, 1000, 1001).tolist()
    assert set(found) == {1000, 1000.5}


def test_integers_are_unbiased_over_any_range():
    key = kr.random.key(0)
    assert set(kr.random.randint(key, 9999, -128, 128, kr.int8).tolist()) == set(range(-128, 128))
    for high in (3 * 2**62, 2**64):
        found = kr.random.randint(key, 10_000, 0, high, kr.uint64)
        assert distance(found, lambda x, high=high: x / float(high)) < 1.95


def test_bernoulli_and_permutation():
    key = kr.random.key(0)
    shares = kr.random.bernoulli(key, [0, 0.25, 1], (10_000, 3)).numpy().mean(axis=0)
    assert shares.tolist() == [0, pytest.approx(0.25, abs=0.015), 1]
    keys = kr.random.split(key, 1200)
    orders = Counter(tuple(kr.random.permutation(own, 3).tolist()) for own in keys)
    assert len(orders) == 6
    assert all(150 < count < 250 for count in orders.values())
    columns = kr.random.permutation(key, np.arange(20).reshape(2, 10), axis=1).numpy()
    assert sorted(columns[0]) == list(range(10))
    assert (columns[1] == columns[0] + 10).all()


def test_keys_never_repeat():
    keys = [kr.random.key(seed) for seed in (0, 1, -1, 2**32, 2**64)]
    for i in range(100):
        keys.extend(kr.random.split(keys[i]))
    assert len({tuple(key.tolist()) for key in keys}) == len(keys)


KEY = np.zeros(4, np.uint32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kr.random.key(1.5), "seed is 1.5"),
        (lambda: kr.random.key(2**128), "at most 128 bits"),
        (lambda: kr.random.normal(0, 3), r"the key is int64\[\].*kr.random.key\(seed\)"),
        (lambda: kr.random.normal(kr.random.split(KEY), 3), r"the key is uint32\[2, 4\]"),
        (lambda: kr.random.normal(KEY, -1), "negative length"),
        (lambda: kr.random.normal(KEY, 3, kr.int32), "dtype int32 is not supported"),
        (lambda: kr.random.uniform(KEY, 3, minval=[0, 1]), r"minval \(2,\) does not broadcast"),
        (lambda: kr.random.split(KEY, -1), "count is -1"),
        (lambda: kr.random.randint(KEY, 3, 2, 2), "minval < maxval"),
        (lambda: kr.random.randint(KEY, 3, 0, 257, kr.uint8), "maxval <= 256"),
        (lambda: kr.random.randint(KEY, 3, 0, 2.5), "maxval is 2.5"),
        (lambda: kr.random.bernoulli(KEY, [0.5, 0.5], 3), r"p \(2,\) does not broadcast"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(kr.KernelryError, match=message):
        call()
