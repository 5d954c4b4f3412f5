"""A description of a model's inputs and outputs, for data readers and evaluation tasks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quantkit.base.errors import check_choice

# The kinds of output that a model can have. Each is also the name of such a model's default evaluation task.
TASKS = (
    "causal-lm",  # logits for each token, [tokens, vocabulary], from `finish` and then `head`
    "masked-lm",  # the same
    "token-classification",  # logits for each token, [tokens, labels]
    "question-answering",  # for each token, the logits that the answer starts there and ends there, [tokens, 2]
    "seq2seq-lm",  # an encoder-decoder's logits for each token of its decoder, as for causal-lm
    "speech-seq2seq",  # the same, from the log-mel spectrogram of a clip
    "text-classification",  # logits for each text or pair, [samples, labels]; a reranker has one label
    "embeddings",  # [samples, width]
    "image-classification",  # [samples, labels]
    "zero-shot-image-classification",  # [samples, width], a unit embedding of each image or each text
    "classification",  # the same, from inputs that an .npz file holds
    "speech-ctc",  # logits for each frame, [frames, vocabulary]
    "object-detection",  # class logits and boxes for each query, as DETR gives them
    "tensors",  # any [samples, ...] array, from inputs that an .npz file holds
)
_CAPABILITIES = {
    "causal-lm": ("log-likelihood", "generation"),
    "seq2seq-lm": ("generation",),
    "speech-seq2seq": ("generation",),
    "embeddings": ("embedding",),
}
DECODER_INPUTS = ("decoder_input_ids", "decoder_attention_mask")


@dataclass(frozen=True)
class Output:
    name: str
    batch_axis: int | None  # the axis that counts the samples; None where the whole output is one sample's

    def by_sample(self, values: np.ndarray) -> list[np.ndarray]:
        if self.batch_axis is None:
            return [values]
        return [np.asarray(part) for part in np.moveaxis(values, self.batch_axis, 0)]


@dataclass(frozen=True)
class Decoding:
    """How an encoder-decoder's output starts, and which tokens it may hold."""

    start_token: int
    max_tokens: int | None = None  # the decoder's positions
    forced: tuple[tuple[int, ...], ...] = ()  # for each of the first tokens after the start, the ids that it may have
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()  # at the first token that is not forced

    def restrict(self, logits: np.ndarray, step: int) -> np.ndarray:
        """The [rows, vocabulary] logits at `step` after the start, with minus infinity for each barred token."""
        ids = np.arange(logits.shape[1])
        if step < len(self.forced):
            return np.where(np.isin(ids, self.forced[step]), logits, -np.inf)
        barred = self.suppressed + self.suppressed_first * (step == len(self.forced))
        return np.where(np.isin(ids, barred), -np.inf, logits) if barred else logits


@dataclass(frozen=True)
class Similarity:
    """An image's logit for a text is scale * cosine + bias."""

    scale: float
    bias: float = 0.0
    pads_text: bool = False  # whether texts are padded to `max_tokens`, with no mask, as SigLIP was trained
    has_sigmoid: bool = False  # whether each logit is a probability of its own, in place of a softmax over the texts

    def logits(self, images: np.ndarray, texts: np.ndarray) -> np.ndarray:
        return np.asarray(self.scale * np.einsum("id,td->it", images, texts) + self.bias)


@dataclass(frozen=True)
class Traits:
    task: str  # the kind of output, from `TASKS`
    inputs: tuple[str, ...] = (
        "input_ids",
        "attention_mask",
    )  # the arguments that the model takes; the first is required
    vocabulary: int | None = None
    max_tokens: int | None = None  # the longest sequence that the model has positions for
    labels: tuple[str, ...] = ()  # a classifier's names, by index
    multi_label: bool = False  # whether each logit has its own sigmoid, in place of a softmax
    eos_tokens: tuple[int, ...] = ()
    # A padding token's id and its row in the position embedding, for models whose positions skip padding tokens.
    padding_position: tuple[int, int] | None = None
    # An imported graph's own outputs, where they are compared as they are. `forward` then gives a tuple of them.
    outputs: tuple[Output, ...] = ()
    max_batch: int | None = None  # the most samples that can run and be told apart at once
    has_preprocessor: bool = False  # for `tensors`: whether the model's folder says how to read images or audio
    decoding: Decoding | None = None  # of an encoder-decoder that generates
    similarity: Similarity | None = None  # of a model that embeds both images and texts

    def __post_init__(self) -> None:
        check_choice("A model's task", self.task, TASKS)

    @property
    def capabilities(self) -> tuple[str, ...]:
        """What an evaluation task can ask of the model."""
        return ("forward", *_CAPABILITIES.get(self.task, ()))

    @property
    def is_causal_lm(self) -> bool:
        return self.task == "causal-lm"

    @property
    def is_masked_lm(self) -> bool:
        return self.task == "masked-lm"

    @property
    def is_embedder(self) -> bool:
        return self.task == "embeddings"

    @property
    def is_speech_recognizer(self) -> bool:
        return self.task in ("speech-ctc", "speech-seq2seq")

    @property
    def is_classifier(self) -> bool:
        """Whether it predicts classes for a whole sample."""
        return self.task in ("text-classification", "image-classification", "classification")

    @property
    def takes_pairs(self) -> bool:
        """Whether two texts can be joined into one input."""
        return self.task in ("text-classification", "question-answering")

    @property
    def predicts_each_token(self) -> bool:
        return self.task in ("causal-lm", "masked-lm", "token-classification", "question-answering")

    @property
    def takes_raw_tensors(self) -> bool:
        """Whether its inputs come only from an .npz file, with no preprocessing."""
        return self.task in ("tensors", "classification") and not self.has_preprocessor

    @property
    def takes_text(self) -> bool:
        """Whether a tokenizer makes its inputs. A bare graph may call an input `input_ids`, and have no tokenizer."""
        return self.inputs[0] == "input_ids" and not (self.outputs and self.takes_raw_tensors)
