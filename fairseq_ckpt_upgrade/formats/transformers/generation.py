"""`generation_config.json`: fairseq-generate's search, and the decoder's first and last tokens."""

from __future__ import annotations

from ...catalog.published import is_run_by_hub
from ...checkpoint.symbols import SPECIALS
from ..framing import BOS, EOS, PAD, TARGET_TAG, Framing, run_languages
from .jobs import CONFIG, GENERATION, Export
from .table import SPECIAL_IDS

NO_PADDING = {"suppress_tokens": [SPECIALS.index(PAD)]}
# fairseq's beam stops once it has as many sentences as it is wide, gives no empty one, and never picks padding.
_SEARCH = {"num_beams": 5, "early_stopping": True, "min_new_tokens": 1, **NO_PADDING}
_MOST_TOKENS = 200
_BY_HUB = "Texts begin with <s>, as in BARTModel.sample. For fairseq-generate's framing, pass --set prepend_bos=False"


def _row(job: Export, token: str) -> int | None:
    """Return the row of a token of the target's frame. None for its language, unless the run had just one."""
    if token != TARGET_TAG:
        return SPECIALS.index(token)
    vocabulary, codes = job.vocabularies.get("target"), run_languages(job.settings, "target")
    if vocabulary and len(codes) == 1 and codes[0] in vocabulary.codes:
        return vocabulary.word_count + vocabulary.codes.index(codes[0])
    return None


def start_row(job: Export, framing: Framing | None) -> int | None:
    return _row(job, framing.start if framing else EOS)


def add_generation(job: Export, framing: Framing | None) -> None:
    vocabulary, target = job.vocabularies.get("target"), framing.target if framing and framing.target else (EOS,)
    start, end = start_row(job, framing), _row(job, target[-1]) or SPECIALS.index(EOS)
    ids = {"decoder_start_token_id": start, "eos_token_id": end, "forced_eos_token_id": end}
    ids["forced_bos_token_id"] = _row(job, TARGET_TAG) if target[0] == TARGET_TAG else None
    if is_run_by_hub(job.settings):
        ids["forced_bos_token_id"] = SPECIALS.index(BOS)
        job.report.notes.append(_BY_HUB)
    # transformers counts the first and the last token too.
    length = min(_MOST_TOKENS, job.settings["max_target_positions"] - 1) + 2
    generation = {**SPECIAL_IDS, **{key: row for key, row in ids.items() if row is not None}, "max_length": length}
    own = None if vocabulary and vocabulary.languages else job.foreign.get("generation")
    job.documents[GENERATION] = {**generation, "decoder_start_token_id": 2, **own} if own else {**generation, **_SEARCH}
    job.documents[CONFIG]["decoder_start_token_id"] = job.documents[GENERATION].get("decoder_start_token_id")
    missing = "decoder_start_token_id" if start is None else "forced_bos_token_id"
    if ids[missing] is None and (start is None or target[0] == TARGET_TAG):
        job.report.notes.append(f"It has no one target language. Give generate that language's id as {missing}.")
