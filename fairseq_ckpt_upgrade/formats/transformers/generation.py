"""`generation_config.json`: fairseq-generate's beam and length, and the decoder's first tokens."""

from __future__ import annotations

from typing import Any

from .jobs import CONFIG, GENERATION, Export
from .table import SPECIAL_IDS
from .tokenizer import leads_with_language, only_language

# fairseq's beam stops once it has as many sentences as it is wide, gives no empty one, and never picks padding.
SEARCH = {"early_stopping": True, "min_new_tokens": 1, "suppress_tokens": [SPECIAL_IDS["pad_token_id"]]}


def add_generation(job: Export, **options: Any) -> None:
    settings, vocabulary = job.settings, job.vocabularies.get("target")
    generation = {**SPECIAL_IDS, "decoder_start_token_id": 2, "forced_eos_token_id": 2, "num_beams": 5, **options}
    generation["max_length"] = min(200, settings["max_target_positions"])
    if vocabulary and vocabulary.languages:
        key = "forced_bos_token_id" if leads_with_language(settings) else "decoder_start_token_id"
        generation.pop(key, None)
        target = only_language(settings, "target")
        if target in vocabulary.codes and (settings.get("decoder_langtok") or not leads_with_language(settings)):
            generation[key] = vocabulary.word_count + vocabulary.codes.index(target)
    else:
        generation.update(job.foreign.get("generation", {}))
    job.documents[GENERATION] = generation
    job.documents[CONFIG]["decoder_start_token_id"] = generation.get("decoder_start_token_id")
