"""Every family traces to one graph, and a user's model runs whether it traces or not."""

import numpy as np
import pytest

import quantkit
from quantkit import Model, nn
from quantkit.architectures import Architecture, Traits
from quantkit.architectures.tracing import graph_of, interpreter
from quantkit.backends import get_backend
from quantkit.backends.specs import LinearSpec
from quantkit.graph import primitives
from quantkit.quant import InputPlan
from support.backends import backend_named, backend_params
from support.operands import normal
from support.tiny_variants import VARIANTS, variant_inputs

pytestmark = pytest.mark.filterwarnings("ignore:With no config.json")

OPS = get_backend("reference", 1)
WEIGHT = normal(4, 4)


@pytest.mark.parametrize("name", VARIANTS)
def test_one_graph_serves_every_batch_size(variant, name):
    network, inputs = quantkit.load(variant(name)).network, variant_inputs(name)
    batches = ({key: array[:rows] for key, array in inputs.items()} for rows in (1, 2))
    graph, other = (graph_of(network, network.prepare(OPS, batch)) for batch in batches)
    assert graph is other
    assert len(graph.stages) == len(network.blocks) + 2
    assert all(node.op != "python" for node in graph.nodes)


class Custom(Architecture):
    traits = Traits("tensors", ("input",))

    def __init__(self, step):
        self.step = step

    def begin(self, ops, batch):
        return self.step(ops, batch.values)


def packs_its_own_weights(ops, x):
    return ops.linear(x, ops.pack_linear(LinearSpec(WEIGHT, None, InputPlan())))


def branches_on_the_width(ops, x):
    return ops.add(x, x) if x.shape[1] == 4 else x


def reads_its_values(ops, x):
    return ops.upload(np.sort(ops.download(x)))


def counts_its_rows(ops, x):
    return ops.add(x, ops.upload(np.full(x.shape, x.shape[0], np.float32)))


@pytest.mark.parametrize(
    ("step", "traces"),
    [(packs_its_own_weights, True), (branches_on_the_width, True), (reads_its_values, False), (counts_its_rows, False)],
)
def test_a_forward_pass_gives_what_its_python_gives(step, traces):
    network = Custom(step)
    for rows in (2, 5):
        batch = network.prepare(OPS, {"input": (x := normal(rows, 4))})
        np.testing.assert_array_equal(network.forward(OPS, batch), step(OPS, x))
        assert all(node.op != "python" for node in graph_of(network, batch).nodes) == traces


class TwoStreams(nn.Module):
    def forward(self, ops, x, batch):
        return ops.add(*x), ops.activate(x[1], "tanh")


class Paired(Custom):
    blocks = (TwoStreams(), TwoStreams())

    def finish(self, ops, x, batch):
        return ops.multiply(*x)


def test_a_block_can_hand_on_several_tensors():
    network, x, state = Paired(lambda ops, x: (x, ops.add(x, x))), normal(3, 4), ()
    run = interpreter(network, OPS, network.prepare(OPS, {"input": x}), by_stage=True)
    for stage in range(4):
        state = run.run_stage(stage, state)
    np.testing.assert_allclose(state[0], (3 * x + np.tanh(2 * x)) * np.tanh(np.tanh(2 * x)), atol=1e-5)


class Scaled(nn.Module):
    """A block with a primitive, which a backend's recording cannot capture."""

    def __init__(self, block):
        self.block = block

    def forward(self, ops, x, batch):
        return primitives.multiply(ops, self.block.forward(ops, x, batch), 0.5)


@pytest.mark.parametrize("backend", backend_params())
def test_decoding_with_primitives_gives_the_tokens_of_whole_passes(variant, backend):
    network = quantkit.load(variant("llama")).network
    model = Model(network.copy_with(blocks=list(map(Scaled, network.blocks))), backend_named(backend))
    ids = [5, 17, 40]
    for _ in range(6):
        ids.append(int(model(input_ids=[ids])[0, -1].argmax()))
    assert np.ravel(model.generate([ids[:3]], 6)).tolist()[-6:] == ids[3:]
