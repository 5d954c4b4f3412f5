"""What a seeded model's folder holds, apart from the writing of it."""

import math
import zlib

import numpy as np


class Plan:
    """`files` holds JSON documents by name, and `parts` the plans of further weight files, by folder."""

    def __init__(self, config=None, files=()):
        self.files = ({} if config is None else {"config.json": config}) | dict(files)
        self.parts = {}
        self.draws = {}  # for each tensor: shape, mean and deviation

    def tensors(self, seed=0, dtype=np.float32):
        """Names and arrays, one at a time. RandomState's stream is frozen, which golden outputs rely on."""
        for name, (shape, mean, deviation) in self.draws.items():
            random = np.random.RandomState([seed, zlib.crc32(name.encode())])
            values = mean + deviation * random.standard_normal(shape)
            yield name, np.asarray(values, np.int64 if name.endswith("num_batches_tracked") else dtype)

    def tensor(self, name, shape, deviation, mean=0.0):
        self.draws[name] = (tuple(shape), mean, deviation)

    def layer(self, path, outputs, *inputs, bias=True, gain=1.0):
        """A matrix or a kernel that multiplies the size of its input by about `gain`."""
        self.tensor(f"{path}.weight", (outputs, *inputs), gain / math.sqrt(math.prod(inputs)))
        if bias:
            self.tensor(f"{path}.bias", (outputs,), 0.1)

    def norm(self, path, width, bias=True):
        self.tensor(f"{path}.weight", (width,), 0.1, mean=1.0)
        if bias:
            self.tensor(f"{path}.bias", (width,), 0.1)

    def batch_norm(self, path, width):
        self.norm(path, width)
        self.tensor(f"{path}.running_mean", (width,), 0.1)
        self.tensor(f"{path}.running_var", (width,), 0.1, mean=1.0)
        self.tensor(f"{path}.num_batches_tracked", (), 0, mean=100)

    def encoder_layer(self, path, names, width, hidden, qkv_bias=True):
        """`names` are of the query, key, value and output, the two feed-forward layers, and the two norms."""
        *qkv, output, up, down, first_norm, second_norm = (f"{path}.{name}" for name in names.split())
        for name in qkv:
            self.layer(name, width, width, bias=qkv_bias)
        self.layer(output, width, width, gain=0.5)
        self.layer(up, hidden, width)
        self.layer(down, width, hidden)
        self.norm(first_norm, width)
        self.norm(second_norm, width)


def labelled(*names):
    return {"id2label": {str(index): name for index, name in enumerate(names)}}
