"""Small float ONNX models with seeded weights, and running them in ONNX Runtime as the outside reference."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from quantkit.architectures.imported.steps import Region


class Builder:
    """`b.Relu(x)` adds a node and returns its output's name. An array as an operand becomes an initializer."""

    def __init__(self, opset=17, dtype=np.float32):
        self.nodes, self.initializers, self.inputs, self.opset, self.dtype = [], [], [], opset, dtype
        self.random = np.random.default_rng(0)

    def input(self, name, *dims, dtype=None):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, dims))
        return name

    def weight(self, name, *shape, scale=None):
        scale = scale or (np.prod(shape) / max(shape)) ** -0.5 / 2
        return self.constant((self.random.standard_normal(shape) * scale).astype(self.dtype), name)

    def constant(self, value, name=None):
        if isinstance(value, str):
            return value
        array = np.asarray(value, self.dtype if isinstance(value, float) else None)
        self.initializers.append(numpy_helper.from_array(array, name or f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op, [self.constant(each) for each in inputs], names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def linear(self, x, name, inputs, outputs):
        y = self.MatMul(x, self.weight(f"{name}.weight", inputs, outputs, scale=inputs**-0.5))
        return self.Add(self.weight(f"{name}.bias", outputs, scale=0.1), y)

    def batch_norm(self, x, name, channels):
        vectors = [self.weight(f"{name}.{part}", channels, scale=1) for part in ("weight", "bias", "mean")]
        variance = self.random.uniform(0.5, 2, channels).astype(self.dtype)
        return self.BatchNormalization(x, *vectors, self.constant(variance, f"{name}.variance"))

    def layer_norm(self, x, name, width):
        """As exporters write it before opset 17."""
        centred = self.Sub(x, self.ReduceMean(x, axes=[-1]))
        deviation = self.Sqrt(self.Add(self.ReduceMean(self.Pow(centred, 2.0), axes=[-1]), 1e-5))
        scaled = self.Mul(self.Div(centred, deviation), self.weight(f"{name}.weight", width, scale=1))
        return self.Add(scaled, self.weight(f"{name}.bias", width, scale=0.1))

    def model(self, **outputs):
        nodes = [*self.nodes, *(helper.make_node("Identity", [value], [name]) for name, value in outputs.items())]
        graph = helper.make_graph(
            nodes, "test", self.inputs, [onnx.ValueInfoProto(name=name) for name in outputs], self.initializers
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)
        return onnx.shape_inference.infer_shapes(model, data_prop=True)

    def save(self, file, **outputs):
        onnx.save(self.model(**outputs), file)
        return file


def mlp(file, dtype=np.float32, batch="batch"):
    b = Builder(dtype=dtype)
    x = b.Gemm(b.input("x", batch, 48), b.weight("first.weight", 96, 48), b.weight("first.bias", 96), transB=1)
    x = b.Relu(b.linear(b.Relu(b.batch_norm(x, "norm", 96)), "second", 96, 64))
    return b.save(file, y=b.linear(x, "third", 64, 40))


def cnn(file):
    """A residual block, a depthwise one with squeeze-and-excite, and a transposed convolution. It has three outputs."""
    b = Builder(13)

    def conv(x, name, outputs, inputs, size, **attributes):
        weight = b.weight(f"{name}.weight", outputs, inputs, size, size, scale=(inputs * size * size) ** -0.5)
        return b.Conv(x, weight, pads=[size // 2] * 4, **attributes)

    x = b.Relu(b.batch_norm(conv(b.input("image", "batch", 3, "height", "width"), "stem", 32, 3, 3), "stem_norm", 32))
    x = b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    x = b.Relu(b.Add(x, conv(b.Relu(conv(x, "block.0", 32, 32, 3)), "block.1", 32, 32, 3)))
    x = conv(x, "depthwise", 32, 1, 3, group=32)
    x = b.Mul(x, b.Sigmoid(x))
    x = b.Mul(x, b.HardSigmoid(conv(b.GlobalAveragePool(x), "excite", 32, 32, 1)))
    grown = b.ConvTranspose(
        x, b.weight("grow.weight", 32, 8, 4, 4), b.weight("grow.bias", 8), strides=[2, 2], pads=[1] * 4
    )
    scores = b.linear(b.Flatten(b.GlobalAveragePool(x)), "classifier", 32, 12)
    return b.save(
        file, mask=b.batch_norm(grown, "grow_norm", 8), scores=scores, best=b.ArgMax(scores, axis=1, keepdims=0)
    )


def encoder(file, vocabulary=300, length="length", tied_head=False):
    """A BERT layer in opset 11, as optimum's older exports have it."""
    b = Builder(11)
    ids, mask = (b.input(name, "batch", length, dtype=np.int64) for name in ("input_ids", "attention_mask"))
    bias = b.Mul(b.Sub(1.0, b.Cast(b.Unsqueeze(mask, axes=[1, 2]), to=1)), -3e38)
    x = b.layer_norm(b.Gather(b.weight("embedding.weight", vocabulary, 64, scale=0.3), ids), "norm.0", 64)
    q, k, v = (
        b.Transpose(b.Reshape(b.linear(x, name, 64, 64), [0, 0, 4, 16]), perm=order)
        for name, order in (("query", [0, 2, 1, 3]), ("key", [0, 2, 3, 1]), ("value", [0, 2, 1, 3]))
    )
    attended = b.MatMul(b.Softmax(b.Add(b.Div(b.MatMul(q, k), 4.0), bias), axis=3), v)
    attended = b.Reshape(b.Transpose(attended, perm=[0, 2, 1, 3]), [0, 0, 64])
    x = b.layer_norm(b.Add(b.linear(attended, "output", 64, 64), x), "norm.1", 64)
    up = b.linear(x, "up", 64, 128)
    up = b.Mul(b.Mul(up, b.Add(b.Erf(b.Div(up, 2**0.5)), 1.0)), 0.5)
    x = b.layer_norm(b.Add(b.linear(up, "down", 128, 64), x), "norm.2", 64)
    if tied_head:
        return b.save(file, logits=b.MatMul(x, b.Transpose("embedding.weight", perm=[1, 0])))
    return b.save(file, last_hidden_state=x)


def recurrent(file):
    """A bidirectional LSTM on sequences of their own lengths, and a GRU. Its state has samples on its second axis."""
    b = Builder(14)
    x, lengths = (
        b.Transpose(b.input("x", "batch", "steps", 32), perm=[1, 0, 2]),
        b.input("lengths", "batch", dtype=np.int32),
    )
    weights = [b.weight("lstm.w", 2, 128, 32), b.weight("lstm.r", 2, 128, 32), b.weight("lstm.b", 2, 256)]
    y, hidden, _ = b.LSTM(x, *weights, lengths, hidden_size=32, direction="bidirectional", outputs=3)
    y = b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 64])
    weights = [b.weight("gru.w", 1, 96, 64), b.weight("gru.r", 1, 96, 32), b.weight("gru.b", 1, 192)]
    _, last = b.GRU(y, *weights, hidden_size=32, outputs=2)
    return b.save(file, last=b.Squeeze(last, [0]), hidden=hidden)


MODELS = {"mlp": mlp, "cnn": cnn, "encoder": encoder, "recurrent": recurrent}


def samples(kind, count, seed=0, size=12):
    random = np.random.default_rng(seed)
    lengths = random.integers(2, size + 1, count)
    if kind == "encoder":
        mask = (np.arange(size) < lengths[:, None]).astype(np.int64)
        return {"input_ids": random.integers(300, size=(count, size)), "attention_mask": mask}
    if kind == "recurrent":
        return {"x": random.standard_normal((count, size, 32), np.float32), "lengths": lengths.astype(np.int32)}
    name, shape = {"mlp": ("x", (48,)), "cnn": ("image", (3, size, size + 4))}[kind]
    return {name: random.standard_normal((count, *shape), np.float32)}


def with_data(kind, folder, count=48):
    """The model's file, and an .npz file of its inputs."""
    np.savez(data := folder / f"{kind}.npz", **samples(kind, count))
    return MODELS[kind](folder / f"{kind}.onnx"), data


def in_runtime(file, inputs):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def in_quantkit(model, inputs):
    result = model(**inputs)
    return result if isinstance(result, dict) else {model.network.traits.outputs[0].name: result}


def largest_difference(expected, actual):
    """Over the largest magnitude, for the float output where that is largest."""
    assert {name: array.shape for name, array in expected.items()} == {name: a.shape for name, a in actual.items()}
    floats = (name for name in expected if expected[name].dtype.kind == "f")
    return max(np.abs(expected[name] - actual[name]).max() / np.abs(expected[name]).max() for name in floats)


def left_to_runtime(network):
    """The operators that ONNX Runtime runs."""
    regions = (step for block in network.blocks for step in block.steps if isinstance(step, Region))
    return {node.op_type for region in regions for node in region.code.subgraph.nodes}
