"""quantkit as a model back end of lm-evaluation-harness. Importing this module registers it as "quantkit".

python -m quantkit.lm_eval --model quantkit --model_args pretrained=my-model-int8 --tasks hellaswag
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.base.errors import InputError, check_keys, import_extra
from quantkit.data import Sample, collate, load_tokenizer
from quantkit.data.preprocess.chat_templates import chat_templates
from quantkit.data.preprocess.windows import token_array
from quantkit.data.tasks.prompts import DEFAULT_WINDOW, Prompter
from quantkit.evaluation.comparison import batched
from quantkit.evaluation.language_runners import (
    CONTEXT_LENGTHS,
    NO_TOKEN,
    GenerationRunner,
    LikelihoodRunner,
    text_until,
)
from quantkit.evaluation.runners import NetworkRunner
from quantkit.evaluation.tasks.generation import Generation
from quantkit.workflows.load import load

import_extra("lm_eval", "lm-eval", "The back end for lm-evaluation-harness")

from lm_eval import utils  # noqa: E402
from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402
from tqdm import tqdm  # noqa: E402

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p")  # which greedy decoding has no use for


@register_model("quantkit")
class QuantkitLM(TemplateLM):
    """`pretrained` is any causal language model that `quantkit.load` opens, and `options` are that function's keywords.

    The harness passes `device` to every back end, and by default names a GPU. Here `backend` chooses.
    """

    tokenizer_name = ""  # keys the harness's cache of prompts

    def __init__(
        self,
        pretrained: str | Path,
        batch_size: int | str | None = None,
        max_length: int | None = None,
        device: str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        model = load(pretrained, **options)
        self._traits, self._ops, self._runner = model.network.traits, model.backend, NetworkRunner(model.network)
        if not self._traits.is_causal_lm or model.folder is None:
            raise InputError(f"{pretrained}: the harness needs a causal language model, and this one is {model.task}.")
        self._prompter = Prompter(load_tokenizer(model.folder), chat=False)
        self._tokenizer, self.tokenizer_name = self._prompter.tokenizer, str(pretrained).replace("/", "__")
        self.max_length = max_length or self._traits.max_tokens or DEFAULT_WINDOW
        # The harness's default is 1, which would only be slower.
        is_given = str(batch_size).isdecimal() and int(str(batch_size)) > 1
        self._prompts_together = int(str(batch_size)) if is_given else max_batch_size or Generation.batch_size or 1

    @property
    def eot_token_id(self) -> int:
        eos = self._tokenizer.special_id("eos")
        return self._traits.eos_tokens[0] if eos is None else eos

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if (bos := self._tokenizer.special_id("bos")) is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        return self._tokenizer.encode(string, False) if add_special_tokens is False else self._prompter.tokens(string)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return chat_templates(self._tokenizer.folder).get("default") if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """With no generation prompt, the last message is the start of the answer."""
        prompter = Prompter(self._tokenizer, chat=True)
        if add_generation_prompt:
            return prompter.text(chat_history, "The harness's prompt")
        return prompter.text(chat_history[:-1], "The harness's prompt") + chat_history[-1]["content"]

    def _loglikelihood_tokens(self, requests: Sequence[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        runner, results = LikelihoodRunner(self._runner, self._traits), []
        with tqdm(total=len(requests), desc="Log-likelihoods", disable=kwargs.get("disable_tqdm")) as bar:
            for samples in batched(self._by_context(requests), None, self._ops.device):
                lengths = np.array([sample.shared for sample in samples for _ in sample.all_inputs])
                batch = collate([each for sample in samples for each in sample.all_inputs]) | {CONTEXT_LENGTHS: lengths}
                ((rows,),) = runner.outputs(self._ops, [batch], lambda fraction: None)
                results += [(float(total), bool(is_greedy)) for total, is_greedy in rows]
                bar.update(len(rows))
        for (texts, *_), result in zip(requests, results, strict=True):
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def _by_context(self, requests: Sequence[Any]) -> Iterator[Sample]:
        """A continuation's last token is not run, so a text may have one token more than the model has positions."""
        for *_, ending in requests:
            if not 0 < len(ending) <= self.max_length:
                raise InputError(f"A continuation has {len(ending):,} tokens, and needs from 1 to {self.max_length:,}.")
        cut = ((context[-(self.max_length + 1 - len(ending)) :], ending) for _, context, ending in requests)
        for context, group in groupby(cut, lambda pair: pair[0]):
            first, *more = (
                {"input_ids": token_array(context + each, self._traits, self._tokenizer)} for _, each in group
            )
            yield Sample(first, more=tuple(more), shared=len(context))

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for (text,) in tqdm([request.args for request in requests], desc="Texts", disable=disable_tqdm):
            windows = utils.get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            parts = [(None, *utils.make_disjoint_window(window)) for window in windows]
            totals.append(sum(total for total, _ in self._loglikelihood_tokens(parts, disable_tqdm=True)))
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), totals[-1])
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        answers = []
        with tqdm(total=len(requests), desc="Generating", disable=disable_tqdm) as bar:
            for settings, group in groupby((request.args for request in requests), lambda args: args[1]):
                prompts = [prompt for prompt, _ in group]
                for start in range(0, len(prompts), self._prompts_together):
                    some = prompts[start : start + self._prompts_together]
                    for prompt, answer in zip(some, self._answers(some, settings), strict=True):
                        self.cache_hook.add_partial("generate_until", (prompt, settings), answer)
                        answers.append(answer)
                    bar.update(len(some))
        return answers

    def _answers(self, prompts: list[str], given: dict[str, Any]) -> list[str]:
        settings = normalize_gen_kwargs(given, 256)
        check_keys("The task's generation_kwargs", settings, ("until", "max_gen_toks", "do_sample", *_SAMPLING_KEYS))
        count, stops = settings["max_gen_toks"], tuple(filter(None, settings["until"]))
        if settings["do_sample"]:
            raise InputError("quantkit's back end decodes greedily. Pass --gen_kwargs do_sample=False.")
        if count >= self.max_length:
            raise InputError(f"max_gen_toks is {count:,}, which leaves no room in {self.max_length:,} positions.")
        texts = ((self.tok_encode(prompt) or [self.prefix_token_id])[count - self.max_length :] for prompt in prompts)
        batch = collate([{"input_ids": token_array(ids, self._traits, self._tokenizer)} for ids in texts])
        runner = GenerationRunner(self._runner, self._traits, self._tokenizer, count, stops)
        ((rows,),) = runner.outputs(self._ops, [batch], lambda fraction: None)
        return [text_until(self._tokenizer.decode(row[row != NO_TOKEN]), stops) for row in rows]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
