"""Each benchmarked job as one would write it in NumPy. The peers serve these, and replies are checked against them."""

import numpy as np


def tanh(x: np.ndarray) -> list[np.ndarray]:
    return [np.tanh(x)]


def add(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    return [a + b]


def tanh_gradient(x: np.ndarray, dy: np.ndarray) -> list[np.ndarray]:
    y = np.tanh(x)
    return [y, dy * (1 - y * y)]


def chain(x: np.ndarray) -> list[np.ndarray]:
    return [np.tanh(np.log1p(np.maximum(np.cos(np.sinh(x)), 0)))]


def dense(x: np.ndarray) -> list[np.ndarray]:
    return [np.tanh(x @ DENSE_WEIGHTS)]


DENSE_WEIGHTS = (np.cos(np.arange(64 * 64)).reshape(64, 64) / 8).astype(np.float32)
