"""A network on a backend, with NumPy arrays in and out."""

from __future__ import annotations

from typing import Any

import numpy as np

from quantkit.architectures.base import Architecture
from quantkit.architectures.batch import float_input
from quantkit.architectures.generation import Sampling, decode
from quantkit.architectures.traits import Similarity
from quantkit.backends import Backend, on_host
from quantkit.base.errors import InputError, check_count, check_keys
from quantkit.nn.attention import token_mask


class Model:
    """A callable network. It is thread-safe."""

    def __init__(self, network: Architecture, backend: Backend) -> None:
        self.network = network
        self.backend = backend

    @property
    def task(self) -> str:
        return self.network.traits.task

    def __call__(self, /, *first: Any, **named: Any) -> Any:
        """Logits, or pooled embeddings. Where there is a row for each token, those of padding are zero.

        An imported graph with several outputs gives a dict of them.
        """
        if self.task == "speech-ctc" and (mask := named.pop("attention_mask", None)) is not None:
            return self._each_clip(self._inputs(first, named), mask)
        inputs, traits = self._inputs(first, named), self.network.traits
        if traits.similarity:
            return self._compare_towers(inputs, traits.similarity)
        # A graph whose outputs cannot be split by sample takes whatever batch the caller gives.
        axes = [output.batch_axis for output in traits.outputs] or [0]
        count = len(np.atleast_1d(inputs[traits.inputs[0]]))
        if traits.max_batch is None or count <= traits.max_batch or None in axes:
            results = self.run_batch(inputs)
        else:
            spans = (slice(start, start + traits.max_batch) for start in range(0, count, traits.max_batch))
            parts = [self.run_batch({name: array[span] for name, array in inputs.items()}) for span in spans]
            results = [np.concatenate(part, axis) for part, axis in zip(zip(*parts, strict=True), axes, strict=True)]
        return (
            {each.name: result for each, result in zip(traits.outputs, results, strict=True)}
            if results[1:]
            else results[0]
        )

    def run_batch(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Every output for one batch, which must be no larger than the model takes."""
        ops, network = self.backend, self.network
        batch = network.prepare(ops, inputs)
        output = network.forward(ops, batch)
        if network.traits.outputs:
            return [on_host(ops, each) for each in output]
        values = ops.download(output if network.head is None else network.head.forward(ops, output))
        traits = network.traits
        if batch.mask is None or not (traits.predicts_each_token or traits.is_speech_recognizer or traits.decoding):
            return [values]
        if batch.mask.all():
            return [values.reshape(*batch.mask.shape, -1)]
        padded = np.zeros((*batch.mask.shape, values.shape[-1]), np.float32)
        padded[batch.mask] = values
        return [padded]

    def _compare_towers(self, inputs: dict[str, np.ndarray], similarity: Similarity) -> np.ndarray:
        """Each image's logit for each text. With only images or only texts, their embeddings."""
        texts = {name: array for name, array in inputs.items() if name != "pixel_values"}
        if "pixel_values" not in inputs or "input_ids" not in texts:
            return self.run_batch(inputs)[0]
        return similarity.logits(self.run_batch({"pixel_values": inputs["pixel_values"]})[0], self.run_batch(texts)[0])

    def _each_clip(self, inputs: dict[str, np.ndarray], attention_mask: Any) -> np.ndarray:
        """Run padded clips one at a time without their padding, and right-pad the results."""
        clips = float_input(inputs, self.network.traits.inputs[0], ("batch", "samples"))
        masks = token_mask(attention_mask, clips.shape)
        if masks.all():
            return self(clips)
        results = [self(clip[mask][None])[0] for clip, mask in zip(clips, masks, strict=True)]
        longest = max(map(len, results))
        return np.stack([np.pad(frames, ((0, longest - len(frames)), (0, 0))) for frames in results])

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int = 128,
        stop_at_eos: bool = False,
        *,
        attention_mask: Any = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> np.ndarray:
        """The new ids, [batch, tokens]; greedy at a temperature of zero. A row that ends early repeats its last id.

        For a speech model, `input_ids` is its `input_features`.
        """
        inputs = self._inputs((input_ids,), {"attention_mask": attention_mask})
        count = check_count("max_new_tokens", max_new_tokens, low=0)
        sampling = Sampling(temperature, seed, top_k, top_p)
        steps = list(decode(self.network, self.backend, inputs, count, stop_at_eos, sampling))
        return np.stack(steps, axis=1) if steps else np.zeros((len(input_ids), 0), np.int64)

    def _inputs(self, first: tuple[Any, ...], named: dict[str, Any]) -> dict[str, np.ndarray]:
        names = self.network.traits.inputs
        if len(first) > len(names):
            raise InputError(f"This model takes at most {len(names)} inputs: {', '.join(names)}.")
        given = dict(zip(names, first, strict=False)) | named
        try:
            inputs = {name: np.asarray(value) for name, value in given.items() if value is not None}
        except ValueError as error:
            raise InputError("Rows of an input differ in length. Pad them, and pass an attention_mask.") from error
        # Tokenizers give token types to models that have none. All-zero ones are ignored.
        if "token_type_ids" not in names and not np.any(inputs.get("token_type_ids", 1)):
            del inputs["token_type_ids"]
        check_keys("This model's inputs", inputs, names)
        if names[0] not in inputs and not (self.network.traits.similarity and "input_ids" in inputs):
            raise InputError(f"This model needs {names[0]}.")
        return inputs
