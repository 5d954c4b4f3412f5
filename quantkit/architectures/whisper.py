"""Whisper: two convolutions over a log-mel spectrogram of fixed length, and then an encoder-decoder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantkit import nn
from quantkit.architectures.bart import BartLayers
from quantkit.architectures.batch import Batch, float_input
from quantkit.architectures.config import Config
from quantkit.architectures.encoder_decoder import EncoderDecoder, State, generation_config, read_decoding
from quantkit.architectures.heads import named_task
from quantkit.architectures.model_type import ModelType
from quantkit.architectures.traits import DECODER_INPUTS, Traits
from quantkit.architectures.weights import Weights
from quantkit.backends import Backend, Sequences, Tensor
from quantkit.base.errors import InputError, brief, warn


class Whisper(EncoderDecoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        named_task(config, {"ForConditionalGeneration": "speech-seq2seq"})
        weights.optional_prefixes("model.")
        encoder, decoder = (BartLayers(config, weights, name, True, key_bias=False) for name in ("encoder", "decoder"))
        width, vocabulary = encoder.d_model, config.count("vocab_size", 51865)
        self.mel_bins, self.frames = config.count("num_mel_bins", 80), config.count("max_source_positions", 1500)
        self.convolutions = nn.Sequential(
            weights.conv("encoder.conv1", (width, self.mel_bins, 3), padding=1),
            nn.Activation("gelu"),
            weights.conv("encoder.conv2", (width, width, 3), stride=2, padding=1),
            nn.Activation("gelu"),
        )
        self.source_positions = weights.embedding("encoder.embed_positions", self.frames, width)
        tied, positions = config.flag("tie_word_embeddings", True), config.count("max_target_positions", 448)
        self.embedding, self.head = weights.table_and_head(
            "decoder.embed_tokens", "proj_out", (vocabulary, width), tied
        )
        self.target_positions = weights.embedding("decoder.embed_positions", positions, width)
        self.set_blocks(encoder.encoder_blocks(), encoder.norm("encoder.layer_norm"), decoder.decoder_blocks())
        self.norm = decoder.norm("decoder.layer_norm")
        decoding = read_decoding(config, vocabulary, positions, start_token=50257)
        self.traits = Traits(
            "speech-seq2seq",
            ("input_features", *DECODER_INPUTS),
            vocabulary,
            eos_tokens=config.eos_tokens(),
            decoding=replace(decoding, forced=_prompt(generation_config(config), vocabulary)),
        )

    def prepare_source(self, ops: Backend, inputs: Mapping[str, np.ndarray]) -> Batch:
        features, wanted = (
            float_input(inputs, "input_features", ("batch", "mel bins", "frames")),
            [self.mel_bins, 2 * self.frames],
        )
        if list(features.shape[1:]) != wanted:
            raise InputError(f"Each clip's input_features must be {wanted}, not shape {list(features.shape[1:])}.")
        return Batch(ops.upload(features[:, :, None]), Sequences.of(ops, [self.frames] * len(features)))

    def embed_source(self, ops: Backend, source: Batch) -> Tensor:
        assert source.sequences is not None
        x = self.convolutions.forward(ops, ops.to_nhwc(source.values))
        return ops.add(
            self.source_positions.forward(ops, source.sequences.positions), ops.reshape(x, (-1, x.shape[-1]))
        )

    def embed_target(self, ops: Backend, batch: Batch) -> Tensor:
        assert batch.sequences is not None
        return ops.add(
            self.embedding.forward(ops, batch.values), self.target_positions.forward(ops, batch.sequences.positions)
        )

    def finish(self, ops: Backend, x: State, batch: Batch) -> Tensor:
        return self.norm.forward(ops, x[0])


def _prompt(settings: Config, vocabulary: int) -> tuple[tuple[int, ...], ...]:
    """The ids allowed for the language, the task and "no timestamps". A language that is not set is detected."""

    def token(value: object) -> tuple[int, ...]:
        return settings.with_values(token=value).counts("token", low=0, high=vocabulary - 1)

    pairs = settings.get("forced_decoder_ids", [])
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError(f"{settings.where}: 'forced_decoder_ids' must list pairs of a position and a token id.")
    languages, tasks = (settings.section(key).values for key in ("lang_to_id", "task_to_id"))
    language, task = settings.get("language"), settings.get("task")
    prompt = [token(list(languages.values()) if value is None else value) for _, value in pairs]
    if languages and (language or task or not prompt):
        known = languages.get(str(language), languages.get(f"<|{language}|>"))
        if language and known is None:
            warn(f"{settings.where}: {brief(language)} is not a language code such as 'en', so it is detected.")
        prompt = [token(list(languages.values()) if known is None else known)]
        prompt += [token(tasks[settings.choice("task", tasks, "transcribe")])] if tasks else []
    no_timestamps = settings.counts("no_timestamps_token_id", (), low=0, high=vocabulary - 1)
    return tuple(filter(None, prompt if no_timestamps in prompt else [*prompt, no_timestamps]))


MODEL_TYPES = {"whisper": ModelType("Whisper", Whisper, "model.encoder.conv2.weight", traced_for_onnx=True)}
