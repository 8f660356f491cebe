"""How a folder is called. As with CTranslate2's own converter, it adds the `</s>` that ends or starts a frame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...catalog.sizes import Settings
from ...checkpoint.symbols import Vocabulary
from ...errors import UpgradeError
from ..framing import BOS, EOS, TAGS, TARGET_TAG, TEXT, Framing, run_languages


class Call(NamedTuple):
    # The keys of config.json that place tokens, and the call as Python.
    config: dict[str, Any]
    text: str


def _tag(settings: Settings, side: str, vocabulary: Vocabulary) -> str:
    """Return the token of the run's first source or target language."""
    tokens = dict(zip(vocabulary.codes, vocabulary.languages))
    code = next(iter(run_languages(settings, side) or tokens), "any")
    if code not in tokens:
        raise UpgradeError(f"its task places language tokens, and no row is known for {code}. Pass --from-langs LIST.")
    return tokens[code]


def call_for(settings: Settings, framing: Framing, vocabularies: Mapping[str, Vocabulary]) -> Call:
    def batch(frame: Sequence[str], side: str) -> str:
        tokens = (_tag(settings, TAGS[item], vocabularies[side]) if item in TAGS else item for item in frame)
        listed = ", ".join("*pieces" if token == TEXT else repr(token) for token in tokens)
        return "[pieces]" if listed == "*pieces" else f"[[{listed}]]"

    if "source" not in vocabularies:
        text = f"ctranslate2.Generator(folder).generate_batch({batch(framing.source, 'target')})"
        return Call({"bos_token": framing.start}, text)
    ends, starts = framing.source[-1] == EOS, framing.start == EOS
    prefix = [token for token in framing.target[:1] if token in (TARGET_TAG, BOS)] if starts else [framing.start]
    arguments = batch(framing.source[:-1] if ends else framing.source, "source")
    arguments += f", target_prefix={batch(prefix, 'target')}" if prefix else ""
    config = {"add_source_eos": ends, "decoder_start_token": EOS if starts else None}
    return Call(config, f"ctranslate2.Translator(folder).translate_batch({arguments})")
