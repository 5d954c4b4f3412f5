"""Building a torch module around a checkpoint's tensors: the user's own, or one from transformers or timm."""

from __future__ import annotations

import contextlib
import copy
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from quantkit.architectures.config import Config
from quantkit.architectures.custom import is_torch_module
from quantkit.architectures.pipeline import has_pipeline
from quantkit.architectures.registry import is_timm
from quantkit.architectures.weights import unwrapped
from quantkit.base import errors
from quantkit.base.errors import InputError, QuantkitError, brief, import_extra, suggestion, warn
from quantkit.base.words import counted
from quantkit.checkpoint import Checkpoint
from quantkit.checkpoint.stored import FLOAT_DTYPES, StoredTensor

# These would make timm download weights, or unpickle a file that the config names.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir", "pretrained_cfg", "pretrained_cfg_overlay")
_VALUE_DEPENDENT_HINT = (
    "torch cannot trace a branch or a size that depends on a tensor's values, as packed sequences and routed "
    "experts have. In your own module, use padding and masks."
)


@dataclass(frozen=True)
class LoadedModule:
    module: Any  # in float32, on the CPU, in eval mode
    uninitialized: frozenset[str] = frozenset()  # the parameters that the checkpoint lacks
    is_transformers: bool = False

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The arguments of `forward` that can be given by name."""
        found = inspect.signature(self.module.forward).parameters
        return {
            name: each for name, each in found.items() if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }

    @property
    def needed_inputs(self) -> list[str]:
        """The arguments that `forward` cannot do without. transformers gives a default to all of them."""
        module, parameters = self.module, self.parameters
        if required := [name for name, each in parameters.items() if each.default is each.empty]:
            return required
        needed = [getattr(module, "main_input_name", None) or next(iter(parameters), "")]
        if self.is_transformers and (module.can_generate() or module.base_model is module):
            needed += ["decoder_input_ids"] * ("decoder_input_ids" in parameters)
        if self.is_transformers and hasattr(module, "get_text_features"):  # a text and an image encoder, as in CLIP
            needed += ["input_ids", "pixel_values"]
        return [name for name in dict.fromkeys(needed) if name in parameters]

    @property
    def takes_any_keyword(self) -> bool:
        return any(each.kind == each.VAR_KEYWORD for each in inspect.signature(self.module.forward).parameters.values())


def torch_package() -> ModuleType:
    return import_extra("torch", "torch", "Tracing a model")


@contextlib.contextmanager
def quietly(doing: str) -> Iterator[None]:
    """Silence these libraries' logs and warnings, and report an exception by its first cause."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (MemoryError, QuantkitError):
        raise
    except (Exception, SystemExit) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        hint = f" {_VALUE_DEPENDENT_HINT}" if "FakeTensor" in str(cause) or "data-dependent" in str(cause) else ""
        if own := errors.user_code_error(cause):
            raise InputError(f"{doing} failed at {str(own)[:600]}.{hint}") from error
        text = " ".join(str(cause).strip().split("\n\n")[0].split())[:400]
        raise InputError(f"{doing} failed ({type(cause).__name__}: {text}).{hint}") from error
    finally:
        logging.disable(level)


def float32_values(tensor: StoredTensor) -> np.ndarray:
    return tensor.load().astype(np.float32, copy=False) if tensor.dtype in FLOAT_DTYPES else tensor.load()


def _state_dict(checkpoint: Checkpoint) -> dict[str, Any]:
    torch = torch_package()
    return {name: torch.from_numpy(float32_values(tensor)) for name, tensor in checkpoint.stored.items()}


def own_module(builder: Callable[[], Any], checkpoint: Checkpoint) -> LoadedModule:
    """The module that `builder` makes, or a copy of it if it is one, with the checkpoint's weights."""
    with quietly("Building the --architecture module with no arguments"):
        module = detached_copy(builder) if is_torch_module(builder) else builder()
    if not is_torch_module(module):
        raise InputError(
            "--architecture: a function with no arguments must return a torch.nn.Module, not "
            f"{type(module).__name__}. One that builds a quantkit.nn model must take (config, weights)."
        )
    _load(module, _state_dict(checkpoint), checkpoint.location.weights)
    return LoadedModule(module)


def detached_copy(module: Any) -> Any:
    """A copy in float32, on the CPU and in eval mode, so that the caller's module stays as it is."""
    nn, module = torch_package().nn, getattr(module, "_orig_mod", module)  # as torch.compile wraps it
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return detached_copy(module.module)
    return copy.deepcopy(module).cpu().float().eval()


def _load(module: Any, tensors: Mapping[str, Any], where: object) -> None:
    """Load the weights. A tied one may be stored under any of its names, and a wrapper's prefix is ignored."""
    wanted = module.cpu().float().eval().state_dict(keep_vars=True)
    stored = {unwrapped(name): name for name in tensors}
    found = {key: name for key in wanted if (name := key if key in tensors else stored.get(unwrapped(key)))}
    covered = {id(wanted[key]) for key in found}
    unused = sorted(tensors.keys() - found.values())
    for key, value in wanted.items():
        if id(value) not in covered and not key.endswith("num_batches_tracked"):
            raise InputError(f"{where}: lacks the module's tensor {brief(key)}.{suggestion(key, unused[:500])}")
    with quietly(f"{where}: loading its tensors into the module"):
        module.load_state_dict({key: tensors[name] for key, name in found.items()}, strict=False)
    if unused:
        warn(
            f"{where}: the module has no place for {counted(len(unused), 'tensor')}, such as {brief(unused[0])}. "
            "It runs without them."
        )


def library_of(config: Config) -> str:
    return "timm" if is_timm(config) else "transformers"


def library_class(config: Config) -> Any:
    """What builds the model: a class of transformers, or timm's function. Only their own code is ever used."""
    torch_package()
    library = import_extra(library_of(config), "torch", "Tracing it")
    if library_of(config) == "timm":
        if not isinstance(name := config.get("architecture"), str) or ":" in name or not library.is_model(name):
            raise InputError(f"timm {library.__version__} does not know it either.")
        return library.create_model
    with quietly("Importing its class from transformers"):
        kind = str(config.get("model_type"))
        if kind not in library.CONFIG_MAPPING:
            raise InputError(
                f"transformers {library.__version__} does not know it either, and code in a model's folder is "
                "never run."
            )
        if not config.classes() or has_pipeline(config):
            found = library.MODEL_MAPPING[library.CONFIG_MAPPING[kind]]
            return found[0] if isinstance(found, tuple) else found
        found = getattr(library, config.classes()[0], None)
    if not (isinstance(found, type) and issubclass(found, library.PreTrainedModel)):
        raise InputError(f"transformers {library.__version__} has no model class {brief(config.classes()[0])}.")
    return found


def library_module(config: Config, checkpoint: Checkpoint) -> LoadedModule:
    builder, tensors = library_class(config), _state_dict(checkpoint)
    if config.get("auto_map"):
        warn(f"{config.where} names code of its own, which is not run. This is taken for plain {builder.__name__}.")
    if library_of(config) == "transformers":
        return _from_transformers(builder, config, tensors)
    arguments = config.section("model_args").values
    if refused := next((key for key in _LOADING_ARGUMENTS if key in arguments), None):
        raise InputError(f"Its model_args set {refused}, which would load other files.")
    named = {key: config.get(key) for key in ("num_classes", "global_pool") if config.get(key) is not None}
    with quietly("Building it with timm"):
        module = builder(config.get("architecture"), pretrained=False, **(named | dict(arguments)))
    _load(
        module, {name.removeprefix("timm_model."): each for name, each in tensors.items()}, checkpoint.location.weights
    )
    return LoadedModule(module)


def _from_transformers(model_class: Any, config: Config, tensors: dict[str, Any]) -> LoadedModule:
    library = import_extra("transformers", "torch", "Tracing it")
    bars = library.utils.logging.is_progress_bar_enabled()
    library.utils.logging.disable_progress_bar()
    try:
        with quietly(f"Building {model_class.__name__}"):
            settings = library.CONFIG_MAPPING[config.get("model_type")].from_dict(_without_code(config.values))
            module, found = model_class.from_pretrained(
                None,
                config=settings,
                state_dict=tensors,
                dtype=torch_package().float32,
                attn_implementation="eager",
                experts_implementation="eager",
                output_loading_info=True,
            )
    finally:
        if bars:
            library.utils.logging.enable_progress_bar()
    return LoadedModule(module.eval(), frozenset(found["missing_keys"]), is_transformers=True)


def processed_image(config: Config, folder: Path, image: Any) -> np.ndarray | None:
    """An image as transformers' own processor prepares it. None where it has none that runs here."""
    if library_of(config) != "transformers":
        return None
    with contextlib.suppress(InputError), quietly("Preparing an image"):
        automatic = import_extra("transformers", "torch", "Tracing it").AutoImageProcessor
        return np.asarray(automatic.from_pretrained(folder, trust_remote_code=False)(image)["pixel_values"][0])
    return None


def _without_code(values: Any) -> Any:
    """A config without the keys that can name code to fetch or a pretrained backbone to download, at any depth."""
    if not isinstance(values, dict):
        return values
    kept = {key: value for key, value in values.items() if not key.startswith("_") and key != "auto_map"}
    kept = {key: value for key, value in kept.items() if not key.endswith("_implementation")}
    off = {key: False for key in ("use_pretrained_backbone", "pretrained") if key in kept}
    return {key: _without_code(value) for key, value in kept.items() if key != "checkpoint_path"} | off
