"""BioGPT, finetuned: fairseq's language model, whose task adds a prompt's symbols to the dictionary."""

from __future__ import annotations

import dataclasses

from ..family import Family, Kinds, OwnTask, Stock
from ..sizes import Settings

_MOST_SYMBOLS = 1 << 16


def _prompt(settings: Settings) -> list[str]:
    separator = [str(settings.get("sep_token") or "<seqsep>")] if settings.get("prefix") else []
    count, stem = settings.get("learned_prompt"), settings.get("learned_prompt_pattern") or "learned"
    learned = [f"{stem}{n + 1}" for n in range(min(count, _MOST_SYMBOLS) if isinstance(count, int) else 0)]
    return separator + (str(settings.get("manual_prompt") or "").split() or learned)


BIOGPT = Family(
    "biogpt",
    marks=(),
    architectures=("transformer_lm_prompt_biogpt",),
    tasks={"language_modeling_prompt": OwnTask("language_modeling", "dict.{source_lang}.txt", _prompt)},
    # The caller writes the prompt into the text, so these only say what the last rows stand for.
    settings=Kinds(structural="manual_prompt learned_prompt learned_prompt_pattern prefix sep_token"),
    stock=Stock("transformer_lm_gpt2_small"),
    home="BioGPT's folder src as --user-dir",
)
LARGE = dataclasses.replace(
    BIOGPT,
    name="biogpt-large",
    architectures=("transformer_lm_prompt_biogpt_large",),
    stock=Stock("transformer_lm_gpt2_big"),
)
