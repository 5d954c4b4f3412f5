"""Building a checkpoint's network, and listing its quantizable tensors."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from quantkit import nn
from quantkit.architectures.base import Architecture, UnknownArchitectureError
from quantkit.architectures.config import Config
from quantkit.architectures.custom import Factory, construct, import_factory
from quantkit.architectures.model_type import ModelType
from quantkit.architectures.registry import factory_for, likely_family, model_type_of
from quantkit.architectures.weights import Weights
from quantkit.architectures.wrappers import language_model_config
from quantkit.base.errors import InputError
from quantkit.base.units import format_size
from quantkit.checkpoint import Checkpoint
from quantkit.checkpoint.stacks import ExpertStack
from quantkit.checkpoint.stored import FLOAT_DTYPES, StoredTensor
from quantkit.quant.roles import TensorInfo, is_weight_name, routers


@dataclass(frozen=True, eq=False)
class LoadedModel:
    checkpoint: Checkpoint
    architecture: Architecture | None  # None where quantkit cannot run the model, for the reason in `why_unknown`
    tensors: dict[str, TensorInfo]  # the quantizable tensors, in the network's order
    copies: dict[str, str] = field(default_factory=dict)  # tied tensors that are stored twice, as in `Weights.copies`
    why_unknown: str = ""
    dequantized: tuple[str, ...] = ()  # stored quantized, but run in float32
    stacks: tuple[ExpertStack, ...] = ()  # fused experts. `checkpoint.tensors` has their matrices in their place
    carried: tuple[str, ...] = ()  # the tensors of parts that are not run, such as a vision tower

    @property
    def network(self) -> Architecture:
        if self.architecture is None:
            raise InputError(
                f"{self.checkpoint.location.weights}: cannot be run, as {self.why_unknown}. {self.next_steps()}"
            )
        return self.architecture

    @property
    def model_type(self) -> ModelType | None:
        """The built-in family's entry. An imported graph has none, whatever its config says."""
        return None if self.checkpoint.graph else model_type_of(self.checkpoint.config)

    @property
    def folder(self) -> Path:
        """The folder of the tokenizer's and the preprocessor's files."""
        location = self.checkpoint.location
        return location.folder or location.weights.parent

    @property
    def carried_parts(self) -> list[str]:
        return list(dict.fromkeys(name.removeprefix("model.").partition(".")[0] for name in self.carried))

    @property
    def not_run(self) -> str:
        """A sentence on the parts that are carried along but not run. It is empty if there are none."""
        tensors = {name: self.checkpoint.tensors[name] for name in self.carried}
        if not tensors:
            return ""
        size = format_size(sum(tensor.nbytes for tensor in tensors.values()))
        kept = "are not run" if any(tensor.scheme for tensor in tensors.values()) else "stay float and are not run"
        return (
            f"The language model runs on text alone. The other parts ({', '.join(self.carried_parts)}: {size}) {kept}."
        )

    def next_steps(self) -> str:
        """Advice for a model whose architecture is unknown."""
        family = likely_family(self.checkpoint.tensors) if self.checkpoint.config is None else None
        borrow = f"Its tensor names look like {family}: pass --config FOLDER|ID to borrow a config. " if family else ""
        return (
            f"{borrow}Quantize it with --architecture net.py:Net, its torch module, and --data samples.npz; "
            "or try the quantized weights in your own code after `quantkit export --format float`."
        )


def config_of(checkpoint: Checkpoint) -> Config:
    folder = checkpoint.location.folder
    return Config(checkpoint.config or {}, folder, str((folder or Path()) / "config.json"))


def build(checkpoint: Checkpoint, architecture: str | Factory | None = None) -> LoadedModel:
    """Build the network from the config and the small tensors. Weight matrices load lazily."""
    location, config = checkpoint.location, config_of(checkpoint)
    try:
        if checkpoint.graph is not None:
            return _imported(checkpoint, checkpoint.graph, config)
        given = import_factory(architecture) if isinstance(architecture, str) else architecture
        config = config if given else language_model_config(config)
        factory = given or factory_for(None if checkpoint.config is None else config)
        weights = Weights(checkpoint.tensors, location.weights)
        network = construct(factory, config, weights)
    except UnknownArchitectureError as error:
        return unknown_model(checkpoint, str(error))
    except InputError:
        if (
            architecture is None
            and checkpoint.record
            and "why_unknown" in checkpoint.record.notes
            and not location.borrowed
        ):
            return unknown_model(checkpoint, "it was quantized when its architecture was not known")
        raise
    checkpoint = replace(checkpoint, tensors=cast(Any, weights.tensors))
    weights.warn_of_ignored()
    weights.warn_of_dequantized()
    tensors = weights.declared | _matrices(checkpoint, weights.unused())
    parts = tuple(weights.dequantized), tuple(weights.stacks), tuple(weights.carried)
    return LoadedModel(checkpoint, network, tensors, weights.copies, "", *parts)


def unknown_model(checkpoint: Checkpoint, why: str) -> LoadedModel:
    """A model that cannot be run, but whose matrices can be quantized and compared."""
    return LoadedModel(checkpoint, None, _matrices(checkpoint, list(checkpoint.tensors)), why_unknown=why)


def _imported(checkpoint: Checkpoint, graph: bytes, config: Config) -> LoadedModel:
    from quantkit.architectures.imported.model import import_graph  # these need the onnx extra
    from quantkit.architectures.imported.onnx_graph import parse_graph

    parsed = parse_graph(graph, checkpoint.location.weights)
    network, tensors = import_graph(parsed, checkpoint.tensors, config)
    # A weight such as a transposed convolution's is quantized as the matrix that its layer takes.
    matrices = {layer.path: layer.source for layer in network.modules() if isinstance(layer, nn.Weighted)}
    stored: dict[str, Any] = checkpoint.tensors | {name: matrices[name] for name in tensors}
    unused = _matrices(checkpoint, sorted(checkpoint.tensors.keys() - parsed.tensor_names.values()))
    return LoadedModel(replace(checkpoint, tensors=stored), network, tensors | unused)


def _matrices(checkpoint: Checkpoint, names: list[str]) -> dict[str, TensorInfo]:
    """The tensors of unknown role that look like linear or convolution weights, assumed to have torch's layout.

    MoE routers are left out: they are small, and an error in one changes which experts run.
    """
    found, kept_float = {}, routers(checkpoint.tensors)
    for name in names:
        tensor = checkpoint.tensors[name]
        is_float = not isinstance(tensor, StoredTensor) or tensor.dtype in FLOAT_DTYPES
        if (
            is_float
            and is_weight_name(name)
            and name not in kept_float
            and len(tensor.shape) > 1
            and 0 not in tensor.shape
        ):
            found[name] = TensorInfo(name, "other", tensor.shape)
    return found
