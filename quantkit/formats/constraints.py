"""The models and schemes that each export format runs as `eval` measures them. `export` and `--target` check these.

A tensor that stays float fits every format. docs/export.md has the same as a table.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from quantkit import nn
from quantkit.architectures.build import LoadedModel
from quantkit.architectures.model_type import ModelType
from quantkit.architectures.registry import MODEL_TYPES
from quantkit.base.errors import brief
from quantkit.checkpoint.format import StoredQTensor
from quantkit.formats.compressed.vllm import kernel_notes
from quantkit.formats.gguf import rotation
from quantkit.quant import InputPlan, Scheme, Smooth
from quantkit.quant.ggml_layout import GGML_TYPES, own_layout
from quantkit.quant.inputs import Transform
from quantkit.quant.number_formats import FP8, INT4, INT8, MXFP4, NVFP4, NumberFormat
from quantkit.quant.roles import TensorInfo, by_stack
from quantkit.quant.scale_format import HALF_DTYPES, ScaleFormat

Choice = tuple[Scheme, InputPlan]
Transforms = Mapping[str, tuple[Transform, ...]]  # by tensor

GGUF_BLOCK = 32
_FP8_TILE = 128
ONNX_BLOCKS = (16, 32, 64, 128, 256)
_ONLINE_TRANSFORMS = "has SmoothQuant scales that are not folded"


def half_dtype(loaded: LoadedModel) -> str | None:
    """The 16-bit type that all of the float model's linear layers have, or None."""
    sources = [loaded.checkpoint.tensors[name] for name, tensor in loaded.tensors.items() if tensor.role == "linear"]
    dtypes = {source.description.dtype if isinstance(source, StoredQTensor) else source.dtype for source in sources}
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= HALF_DTYPES.keys() else None


class FormatConstraints:
    name: str
    tasks: tuple[str, ...] = ("causal-lm",)
    runtime = ""
    number_formats: tuple[NumberFormat, ...] = (INT8, INT4)

    @property
    def supported_models(self) -> str:
        def families(task: str) -> str:
            types = (each for each in MODEL_TYPES.values() if self.supports(each) and task in self.tasks_of(each))
            return ", ".join(dict.fromkeys(each.family for each in types))

        embedders = families("embeddings")
        return f"{families('causal-lm')} language models" + (f", and some embedders ({embedders})" if embedders else "")

    def tasks_of(self, model_type: ModelType | None) -> tuple[str, ...]:
        return self.tasks

    def supports(self, model_type: ModelType | None) -> bool:
        """Whether the format's runtime has this model type. None is one that no built-in family has."""
        return True

    def can_quantize(self, tensor: TensorInfo) -> bool:
        """Whether the format stores this tensor quantized under any scheme. If not, it is best left float."""
        return True

    def scale_format(self, loaded: LoadedModel) -> ScaleFormat:
        """The scales that the format's runtimes use without rounding them again."""
        return ScaleFormat(None)

    def notes(self, loaded: LoadedModel, choices: Mapping[str, Choice]) -> list[str]:
        """Notes on schemes that the format holds, but for which its runtime lacks a fast kernel."""
        return []

    def fused_tensors(self, loaded: LoadedModel) -> list[tuple[str, ...]]:
        """The sets of tensors that the runtime fuses into one matmul, which must share a scheme."""
        return []

    def _scheme_obstacle(self, tensor: TensorInfo, scheme: Scheme, plan: InputPlan) -> str | None:
        raise NotImplementedError

    def _rotation_obstacle(self, loaded: LoadedModel, choices: Mapping[str, Choice], rotated: Transforms) -> str | None:
        """Why the runtime cannot rotate the inputs of these tensors, or None."""
        return None

    def model_obstacle(self, loaded: LoadedModel) -> str | None:
        """Why the format cannot hold this model under any recipe, or None."""
        if loaded.architecture is None:
            return f"{self.name} needs a known architecture, and {loaded.why_unknown}"
        kind, task = (loaded.checkpoint.config or {}).get("model_type"), loaded.architecture.traits.task
        if task not in self.tasks_of(loaded.model_type) or not self.supports(loaded.model_type):
            return f"{self.name} holds {self.supported_models}, and this model is of type {brief(kind)}, for {task}"
        return None

    def obstacle(self, tensor: TensorInfo, scheme: Scheme, plan: InputPlan) -> str | None:
        """Why the format cannot hold this tensor, as words that follow its name, or None."""
        if tensor.role == "other":
            return None
        if scheme.format not in self.number_formats:
            return f"is {scheme.format.name}, not one of {', '.join(each.name for each in self.number_formats)}"
        return self._scheme_obstacle(tensor, scheme, plan)

    def obstacles(self, loaded: LoadedModel, choices: Mapping[str, Choice]) -> Iterator[str]:
        """Every reason why the format cannot hold a model whose quantized tensors have these schemes."""
        for name, tensor in loaded.tensors.items():
            if name in choices and (reason := self.obstacle(tensor, *choices[name])):
                yield f"{brief(name)} {reason}"
        rotated = {name: plan.transforms for name, (_, plan) in choices.items() if plan.transforms}
        if rotated and (reason := self._rotation_obstacle(loaded, choices, rotated)):
            yield reason
        why = f"{self.runtime} runs them as one matmul"
        for first, *others in self.fused_tensors(loaded):
            for other in others:
                if _effective(choices.get(other)) != _effective(choices.get(first)):
                    yield f"{brief(first)} and {brief(other)} differ in scheme, and {why}"


def _is_smoothed(plan: InputPlan) -> bool:
    return any(isinstance(step, Smooth) for step in plan.transforms)


def _effective(choice: Choice | None) -> Choice | None:
    """The scheme as vLLM sees it: per-tensor scales are per-channel ones, and their type does not matter."""
    if choice is None:
        return None
    scheme, plan = choice
    if scheme.granularity == "tensor" or scheme.granularity == "channel":
        scheme = replace(scheme, granularity="channel", block_size=1)
    return replace(scheme, scale_dtype="f32"), plan


class GgufConstraints(FormatConstraints):
    name, runtime = "gguf", "llama.cpp"
    number_formats = tuple(each.format for each in GGML_TYPES.values())

    def supports(self, model_type: ModelType | None) -> bool:
        return bool(model_type and model_type.gguf)

    def tasks_of(self, model_type: ModelType | None) -> tuple[str, ...]:
        return model_type.gguf.tasks if model_type and model_type.gguf else ()

    def can_quantize(self, tensor: TensorInfo) -> bool:
        return tensor.shape[tensor.input_axis] % GGUF_BLOCK == 0

    def scale_format(self, loaded: LoadedModel) -> ScaleFormat:
        return ScaleFormat("F16")

    def fused_tensors(self, loaded: LoadedModel) -> list[tuple[str, ...]]:
        return [names for names in by_stack(loaded.tensors.values()).values() if names[1:]]

    def _rotation_obstacle(self, loaded: LoadedModel, choices: Mapping[str, Choice], rotated: Transforms) -> str | None:
        assert loaded.model_type and loaded.model_type.gguf
        if loaded.model_type.gguf.architecture not in rotation.ARCHITECTURES:
            return f"a Hadamard rotation is for llama.cpp's architectures {', '.join(rotation.ARCHITECTURES)}"
        if all(loaded.tensors[name].role != "linear" for name in rotated):
            return "no layer of a block is rotated"
        return "a file's Hadamard rotations must be of one size" if len(set(rotated.values())) > 1 else None

    def _scheme_obstacle(self, tensor: TensorInfo, scheme: Scheme, plan: InputPlan) -> str | None:
        if not self.can_quantize(tensor):
            return f"has rows of {tensor.shape[tensor.input_axis]}, which blocks of {GGUF_BLOCK} do not divide"
        if layout := own_layout(scheme.format):
            if (width := tensor.shape[tensor.input_axis]) % layout.row_multiple:
                return f"has rows of {width}, which the {layout.row_multiple} of {layout.name} do not divide"
        elif scheme.granularity != "block" or scheme.block_size != GGUF_BLOCK or scheme.affine:
            return f"is {scheme}, not in symmetric blocks of {GGUF_BLOCK}"
        elif scheme.scale_dtype != "f16":
            return "has f32 scales, not f16"
        if _is_smoothed(plan):
            return _ONLINE_TRANSFORMS
        if tensor.role != "embedding" and plan.activations != "dynamic":
            return f"was measured with {plan.activations} activations, where llama.cpp's are dynamic int8"
        return None


class CompressedTensorsConstraints(FormatConstraints):
    name, runtime = "compressed-tensors", "vLLM"
    number_formats = (INT8, INT4, FP8, NVFP4, MXFP4)

    def supports(self, model_type: ModelType | None) -> bool:
        return bool(model_type and model_type.vllm)

    def can_quantize(self, tensor: TensorInfo) -> bool:
        return tensor.role == "linear"

    def scale_format(self, loaded: LoadedModel) -> ScaleFormat:
        dtype = half_dtype(loaded)
        return ScaleFormat(dtype, positive=True, vector_dtype=dtype)

    def notes(self, loaded: LoadedModel, choices: Mapping[str, Choice]) -> list[str]:
        return list(kernel_notes(loaded.tensors, choices))

    def fused_tensors(self, loaded: LoadedModel) -> list[tuple[str, ...]]:
        fused = (module for module in loaded.network.modules() if isinstance(module, nn.Fused | nn.Experts))
        groups = (tuple(layer.path for layer in module.modules() if isinstance(layer, nn.Linear)) for module in fused)
        # An expert's own gate and up belong to the group of all its layer's experts, which comes first.
        group_of = {name: group for group in reversed(list(groups)) for name in group if name in loaded.tensors}
        return list(dict.fromkeys(group_of[name] for name in loaded.tensors if name in group_of))

    def _rotation_obstacle(self, loaded: LoadedModel, choices: Mapping[str, Choice], rotated: Transforms) -> str | None:
        layers = [each for each in loaded.network.modules() if isinstance(each, nn.Linear) and each.path in choices]
        layers = [each for each in layers if loaded.tensors[each.path].role == "linear"]
        if len({rotated.get(layer.path) for layer in layers}) > 1:
            return "all quantized layers must have a Hadamard rotation of one size, which rotation_size sets"
        for layer in (each for each in layers if each.path in rotated):
            if layer.bias is not None or loaded.tensors[layer.path].stack:
                return f"vLLM cannot rotate an expert or a layer with a bias, such as {brief(layer.path)}"
        return None

    def _scheme_obstacle(self, tensor: TensorInfo, scheme: Scheme, plan: InputPlan) -> str | None:
        if tensor.role == "embedding" or (tensor.role == "head" and plan.activations == "float"):
            return None  # written dequantized
        if tensor.role == "head":
            return "is the head, whose inputs stay float there"
        if _is_smoothed(plan):
            return _ONLINE_TRANSFORMS
        if scheme.format is FP8 and scheme.granularity == "tile":
            return _tile_obstacle(tensor, scheme)
        if scheme.format is FP8:
            return f"is {scheme}, not per channel or in tiles" if scheme.granularity == "block" else None
        if scheme.granularity == "tile":
            return "is in tiles, which are for fp8"
        if plan.activations != "float":
            fits = scheme.format is INT8 and scheme.granularity != "block" and not scheme.affine
            return None if fits else f"is {scheme} with int8 activations, but W8A8 needs symmetric int8 per channel"
        inputs = tensor.shape[tensor.input_axis]
        if scheme.granularity == "block" and inputs % scheme.block_size:
            return f"has rows of {inputs}, which groups of {scheme.block_size} do not divide"
        return None


def _tile_obstacle(tensor: TensorInfo, scheme: Scheme) -> str | None:
    if scheme.block_size != _FP8_TILE:
        return f"has tiles of {scheme.block_size}, not of {_FP8_TILE}"
    if any(size % _FP8_TILE for size in tensor.shape):
        return f"is {list(tensor.shape)}, which tiles of {_FP8_TILE} do not divide; FP8 per channel takes any shape"
    return None


class OnnxConstraints(FormatConstraints):
    name = "onnx"
    supported_models = "text encoders, image models and imported graphs"
    tasks = (
        "embeddings",
        "text-classification",
        "token-classification",
        "question-answering",
        "masked-lm",
        "image-classification",
        "tensors",
    )

    def model_obstacle(self, loaded: LoadedModel) -> str | None:
        is_imported = loaded.architecture is not None and loaded.checkpoint.graph is not None
        if loaded.architecture and loaded.model_type and loaded.model_type.traced_for_onnx:
            return f"onnx holds {loaded.model_type.family} only as a traced graph, which `quantize --target onnx` makes"
        return None if is_imported else super().model_obstacle(loaded)

    def _scheme_obstacle(self, tensor: TensorInfo, scheme: Scheme, plan: InputPlan) -> str | None:
        if scheme.granularity == "tile":
            return "is in tiles"
        if tensor.role == "embedding" or plan.activations == "float" or scheme.granularity != "block":
            return None
        if scheme.block_size not in ONNX_BLOCKS:
            return f"has blocks of {scheme.block_size}, not of {', '.join(map(str, ONNX_BLOCKS))}"
        if plan.activations == "static":
            return "has blocks with static activations, which need one scale per channel"
        return "is a grouped convolution in blocks" if tensor.groups > 1 else None


FORMAT_CONSTRAINTS = {
    each.name: each for each in (GgufConstraints(), CompressedTensorsConstraints(), OnnxConstraints())
}
