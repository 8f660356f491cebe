"""The special and language tokens that each of fairseq's tasks puts around a text."""

from __future__ import annotations

from typing import NamedTuple

from ..catalog import tasks
from ..catalog.published import is_run_by_hub
from ..catalog.renamed import todays_task
from ..catalog.settings import deciding
from ..catalog.sizes import Settings
from ..checkpoint.symbols import SPECIALS

BOS, PAD, EOS, UNK = SPECIALS
# The places of a text, of the second text of a pair, and of each language's token.
TEXT, SECOND, SOURCE_TAG, TARGET_TAG = "$A", "$B", "{source}", "{target}"
TAGS = {SOURCE_TAG: "source", TARGET_TAG: "target"}
# The settings that `framing_of` follows. A language's spelling, `lang_tok_style`, is in the vocabulary.
_FOLLOWED = """encoder_langtok decoder_langtok langtoks lang_tok_style lang_tok_replacing_bos_eos prepend_bos
add_lang_token add_bos_token init_token separator_token"""
FRAMING_KEYS = frozenset(_FOLLOWED.split())


class Framing(NamedTuple):
    # The encoder's input, or a language model's prompt.
    source: tuple[str, ...]
    # What the decoder is trained to emit. Search ends at its last token. A tag before the text is forced.
    target: tuple[str, ...] = ()
    # The decoder's first input.
    start: str = EOS
    pair: tuple[str, ...] = ()


_PLAIN, _SENTENCE = (TEXT, EOS), (BOS, TEXT, EOS)
_PAIR = (*_SENTENCE, EOS, SECOND, EOS)


def _multilingual(settings: Settings) -> Framing | None:
    decided = deciding(settings, "transformer")
    if (tagged := decided.get("encoder_langtok")) not in (None, "src", "tgt"):
        return None
    source = () if tagged is None else (SOURCE_TAG if tagged == "src" else TARGET_TAG,)
    target = (TARGET_TAG,) if decided.get("decoder_langtok") else ()
    if decided.get("lang_tok_replacing_bos_eos"):
        return Framing((TEXT, *(source or [EOS])), _PLAIN, *target)
    return Framing((*source, *_PLAIN), (*target, *_PLAIN))


def _classifying(settings: Settings) -> Framing | None:
    rows = [settings.get(key) for key in ("init_token", "separator_token")]
    if any(row not in (None, *range(len(SPECIALS))) for row in rows):
        return None
    first, between = (() if row is None else (SPECIALS[row],) for row in rows)
    return Framing((*first, *_PLAIN), pair=(*first, *_PLAIN, *between, SECOND, EOS))


def framing_of(settings: Settings) -> Framing | None:
    """Return the framing of the stored task. None if we don't know how that task places its tokens."""
    task = todays_task(settings)
    if task in ("translation", "translation_from_pretrained_xlm"):
        return Framing(_SENTENCE, _SENTENCE, pair=_PAIR) if is_run_by_hub(settings) else Framing(_PLAIN, _PLAIN)
    if task == tasks.MULTILINGUAL:
        return _multilingual(settings)
    # A pretrained mBART is framed as the task that finetunes and runs it.
    if task == "translation_from_pretrained_bart" or task == "multilingual_denoising":
        text = _SENTENCE if settings.get("prepend_bos") else _PLAIN
        return Framing((*text, SOURCE_TAG), (*text, TARGET_TAG), TARGET_TAG)
    if task in ("denoising", "masked_lm", "multilingual_masked_lm"):
        return Framing(_SENTENCE, _SENTENCE, pair=_PAIR)
    if task in ("sentence_prediction", "sentence_ranking"):
        return _classifying(settings)
    if task == "language_modeling":  # it begins a text with the end of the one before it
        first = BOS if settings.get("add_bos_token") else EOS
        return Framing((first, TEXT), start=first)
    return None


def run_languages(settings: Settings, side: str) -> list[str]:
    """Return the source or the target languages that the run trained, in its order. Empty if it names none."""
    pairs = tasks.listed(settings.get("lang_pairs")) if settings.get("task") == tasks.MULTILINGUAL else []
    codes = [pair.split("-")[0 if side == "source" else -1].strip() for pair in pairs]
    return list(dict.fromkeys(codes or filter(None, [settings.get(f"{side}_lang")])))
