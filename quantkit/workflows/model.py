"""The model that `quantkit.load` returns, which also takes texts, images and audio."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.architectures import Architecture, model
from quantkit.architectures.generation import Sampling, decode, default_new_tokens
from quantkit.backends import Backend
from quantkit.base.errors import InputError, brief, check_count, warn
from quantkit.data import DataOptions, Inputs, Sample, collate, prompt_tokens
from quantkit.data.in_memory import as_array, is_image
from quantkit.data.media import modality_for, takes_media
from quantkit.data.preprocess.sentences import SentenceEncoder
from quantkit.data.preprocess.tokenizer import load_tokenizer
from quantkit.data.samples import is_text
from quantkit.data.zero_shot import TextInputs, class_names
from quantkit.evaluation.comparison import batched, sample_size
from quantkit.evaluation.result import json_ready
from quantkit.evaluation.tasks import task_for
from quantkit.evaluation.tasks.zero_shot import ZeroShot

_SORTED_TOGETHER = 1024  # texts are batched by length within runs of this many; media only as they come


class Model(model.Model):
    """A float or quantized model on a backend. `folder` has its tokenizer or preprocessor. It is thread-safe."""

    def __init__(self, network: Architecture, backend: Backend, folder: Path | None = None) -> None:
        super().__init__(network, backend)
        self.folder = folder

    def encode(self, inputs: Any, batch_size: int | None = None) -> np.ndarray:
        """The embedding of each text or image, as [count, width]. One input alone gives one vector."""
        if not (self.network.traits.is_embedder or self.network.traits.similarity):
            raise InputError(f"`encode` is for embedding models, and this model's task is {self.task}. Use `predict`.")
        items, is_single = self._items(inputs)
        rows = [output for _, output in self._outputs(items, batch_size)]
        return rows[0] if is_single else np.stack(rows) if rows else np.zeros((0, 0), np.float32)

    def predict(self, inputs: Any, batch_size: int | None = None, *, labels: Any = None) -> Any:
        """For each input, what `quantkit run --json` gives for it, in a list. One input alone gives one result.

        `labels` are the classes for zero-shot classification.
        """
        items, is_single = self._items(inputs)
        if labels is not None:
            results = self._zero_shot(items, batch_size, labels)
        elif "generation" in self.network.traits.capabilities:
            results = [self._continued(text) for text in items]
        else:
            task = task_for(self.network.traits, self._folder)
            results = [json_ready(task.predict(*pair)) for pair in self._outputs(items, batch_size)]
        return results[0] if is_single else results

    def _zero_shot(self, items: list[Any], batch_size: int | None, labels: Any) -> list[Any]:
        traits = self.network.traits
        if traits.similarity is None:
            raise InputError(f"Labels are for zero-shot classification, and this model's task is {self.task}.")
        classes, texts = class_names(labels), TextInputs(self._folder, traits)
        embedded = np.stack([row for _, row in self._outputs(list(map(texts.of_class, classes)), batch_size)])
        task, logits = (
            ZeroShot(traits, self._folder).classifier(classes, traits.similarity.has_sigmoid),
            traits.similarity.logits,
        )
        images = self._outputs([Path(item) if isinstance(item, str) else item for item in items], batch_size)
        return [json_ready(task.predict(inputs, logits(row[None], embedded)[0])) for inputs, row in images]

    @property
    def _folder(self) -> Path:
        if self.folder is None:
            raise InputError("This model was not loaded from a folder, so it has no tokenizer or preprocessor.")
        return self.folder

    def _items(self, inputs: Any) -> tuple[list[Any], bool]:
        traits = self.network.traits
        if isinstance(inputs, str | os.PathLike) or is_image(inputs):
            if not (traits.takes_text or takes_media(traits)):
                raise InputError(f"This model takes arrays, with samples on their first axis, not {brief(inputs)}.")
            return [inputs], True
        if (
            isinstance(inputs, tuple)
            and list(map(type, inputs)) == [str, str]
            and traits.takes_text
            and not traits.is_embedder
        ):
            raise InputError("A tuple of two texts could be one pair or two inputs. Give [(a, b)] or [a, b].")
        if isinstance(inputs, Mapping) or hasattr(inputs, "detach") or getattr(inputs, "ndim", 0) > 1:
            named = inputs if isinstance(inputs, Mapping) else {traits.inputs[0]: inputs}
            arrays = {name: np.atleast_1d(as_array(values)) for name, values in named.items()}
            if len({len(array) for array in arrays.values()}) != 1:
                raise InputError("Each input must have one row for each sample.")
            return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)], False
        if not hasattr(inputs, "__iter__"):
            raise InputError(f"Expected texts, images, files or arrays, not {brief(inputs)}.")
        items = list(inputs)
        for item in (item for item in items if isinstance(item, dict)):
            if traits.inputs[0] not in item or not all(isinstance(value, np.ndarray) for value in item.values()):
                raise InputError(f"Give texts, pairs of texts, images, files or arrays, not the dict {brief(item)}.")
        return items, False

    @cached_property
    def _prepare(self) -> Callable[[Any], Inputs]:
        """Turns one text, pair of texts, image or file into a sample."""
        traits = self.network.traits
        if takes_media(traits):
            modality = modality_for(self._folder, traits)
            texts = TextInputs(self._folder, traits) if traits.similarity else None

            def from_media(item: Any) -> Inputs:
                is_file = str(item).lower().endswith(modality.suffixes) and os.path.isfile(item)  # noqa: PTH113
                if texts and isinstance(item, str) and not is_file:
                    return texts(item)
                if is_image(item) and modality.unit == "image":
                    return modality.prepare(item, "An image")
                if not isinstance(item, str | os.PathLike):
                    raise InputError(f"This model takes the path of each {modality.unit}, not {brief(item)}.")
                return modality.prepare(modality.read(Path(item)), item)

            return from_media
        if not traits.takes_text:
            return lambda item: {traits.inputs[0]: as_array(item)}
        encoder = SentenceEncoder(self._folder, traits, DataOptions())

        def from_text(item: Any) -> Inputs:
            texts = list(item) if isinstance(item, tuple | list) and not traits.is_embedder else [item]
            if not 1 <= len(texts) <= 2 or not all(isinstance(text, str) for text in texts):
                raise InputError(f"Each input must be a text{' or two' * (not traits.is_embedder)}, not {brief(item)}.")
            inputs, _, is_cut = encoder.encode(*(text.strip() for text in texts))
            if is_cut:
                warn(f"A text was cut to the model's {encoder.window:,} tokens.")
            return inputs

        return from_text

    def _outputs(self, items: list[Any], batch_size: int | None) -> Iterator[tuple[Inputs, Any]]:
        """Each item's inputs and output, in order."""
        traits, size = self.network.traits, None if batch_size is None else check_count("batch_size", batch_size)
        step = (size or 8) if takes_media(traits) else _SORTED_TOGETHER
        for start in range(0, len(items), step):
            samples = [
                Sample(item if isinstance(item, dict) else self._prepare(item)) for item in items[start : start + step]
            ]
            outputs: dict[Sample, Any] = {}
            for batch in batched(sorted(samples, key=sample_size), size, self.backend.device, traits.max_batch):
                alike = all(is_text(each.inputs) for each in batch) or len({_shapes(each) for each in batch}) == 1
                for part in [batch] if alike else [[each] for each in batch]:
                    outputs |= zip(part, self.run_samples([each.inputs for each in part]), strict=True)
            yield from ((sample.inputs, outputs[sample]) for sample in samples)

    def run_samples(self, samples: list[Inputs]) -> list[Any]:
        """Run samples as one batch, and split the result. One with several outputs has a dict of them."""
        traits, inputs = self.network.traits, collate(samples)
        if "attention_mask" not in (*traits.inputs, *samples[0]):
            inputs.pop("attention_mask", None)
        result = self(**inputs)
        if not traits.outputs:
            ends = [len(each["input_ids"]) if traits.predicts_each_token else None for each in samples]
            return [
                row if end is None or "attention_mask" in samples[0] else row[:end]
                for row, end in zip(result, ends, strict=False)
            ]
        arrays = result.values() if isinstance(result, dict) else [result]
        parts = zip(
            *(output.by_sample(array) for output, array in zip(traits.outputs, arrays, strict=True)), strict=True
        )
        return [dict(zip(result, part, strict=True)) if isinstance(result, dict) else part[0] for part in parts]

    def _continued(self, text: Any) -> dict[str, Any]:
        if self.network.traits.decoding:
            inputs = text if isinstance(text, dict) else self._prepare(text)
        elif isinstance(text, str):
            inputs = {"input_ids": np.array(prompt_tokens(self._folder, text))}
        else:
            raise InputError(f"Each input must be a text to continue, not {brief(text)}.")
        return continue_text(self._folder, self, inputs, None, Sampling(), lambda text: None)


def _shapes(sample: Sample) -> tuple[tuple[int, ...], ...]:
    return tuple(np.shape(array) for array in sample.inputs.values())


def continue_text(
    folder: Path,
    runnable: Model,
    inputs: Inputs,
    count: int | None,
    sampling: Sampling,
    on_text: Callable[[str], None],
) -> dict[str, Any]:
    traits, tokenizer = runnable.network.traits, load_tokenizer(folder)
    prompt = [] if traits.decoding else inputs["input_ids"].tolist()
    if count is None:
        count = default_new_tokens(traits, len(prompt) or 1)
    check_count("--max-new-tokens", count, low=0, high=2**20)
    # Some tokenizers drop a text's first space, so the new ids are decoded after the prompt's last ones.
    context = prompt[-4:]
    skipped, new, streamed = len(tokenizer.decode(context)), list[int](), ""

    def new_text() -> str:
        text = tokenizer.decode(context + new)[skipped:]
        return text.lstrip() if traits.decoding else text

    for ids in decode(runnable.network, runnable.backend, collate([inputs]), count, True, sampling):
        new.append(int(ids[0]))
        whole = new_text().rstrip("\N{REPLACEMENT CHARACTER}")  # an incomplete character
        on_text(whole[len(streamed) :])
        streamed = max(streamed, whole, key=len)
    text = new_text()
    on_text(text[len(streamed) :])
    return {"text": text, "tokens": new, "prompt_tokens": len(inputs.get("input_ids", ()))}
