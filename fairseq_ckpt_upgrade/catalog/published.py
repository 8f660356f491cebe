"""Published model families, as data. To add one, add an entry with the source of its facts."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..checkpoint.symbols import DATA_TAGS, MASK, language_code, todays_codes
from .languages import M2M_100, MBART_50, MBART_CC25, NLLB_200
from .tasks import MULTILINGUAL, listed, paired_languages, task_of

_BART_KEYS = (
    "encoder.layernorm_embedding.weight",
    "decoder.layernorm_embedding.weight",
    "decoder.embed_positions.weight",
)
_PRE_NORM_KEYS = ("encoder.layer_norm.weight", "decoder.layer_norm.weight")
_ROBERTA_KEYS = ("encoder.lm_head.bias", "encoder.sentence_encoder.embed_tokens.weight")
_MBART_START = (",", ".", "▁", "s", "▁de")
_M2M_FILLERS = ("madeupwordforbt", *(f"madeupword{n:04d}" for n in range(7)))


@dataclass(frozen=True)
class PublishedModel:
    name: str
    # The four specials and the dictionary's lines.
    word_count: int
    languages: tuple[str, ...]
    spelling: str
    # Each way in which a published file ends.
    tails: tuple[tuple[str, ...], ...]
    # The file must have one of these tasks or architectures (by prefix), and all of these keys.
    tasks: tuple[str, ...]
    architectures: tuple[str, ...]
    keys: tuple[str, ...]
    source: str
    first_words: tuple[str, ...] = ()

    def tail_for(self, rows: int) -> tuple[str, ...] | None:
        return next((tail for tail in self.tails if self.word_count + len(self.languages) + len(tail) == rows), None)

    def describes(self, settings: Mapping[str, Any], names: Collection[str], rows: int) -> bool:
        if self.tail_for(rows) is None or not all(key in names for key in self.keys):
            return False
        stored = todays_codes(map(language_code, listed(settings.get("langs"))))
        if (stored and stored != self.languages) or (
            self.languages and not set(todays_codes(paired_languages(settings))) <= set(self.languages)
        ):
            return False
        if settings.get("task") in self.tasks:
            return True
        # A finetune keeps the architecture but, under a task with languages, brings a list of its own.
        task = task_of(settings)
        own_list = task is not None and task.has_languages and settings.get("arch") != "denoising_large"
        return not own_list and str(settings.get("arch")).startswith(self.architectures)


PUBLISHED = (
    PublishedModel(
        "mbart-cc25", 250001, MBART_CC25, "[{}]", ((MASK,),),
        ("multilingual_denoising",), ("mbart_", "denoising_large"), _BART_KEYS,
        "fairseq reports #4789, #2247 and #2045; examples/mbart", _MBART_START,
    ),
    # Finetuned releases name the architecture denoising_large. Their documented command builds no <mask>.
    PublishedModel(
        "mbart-50", 250001, MBART_50, "[{}]", ((MASK,), ()),
        ("multilingual_denoising",), ("mbart_", "denoising_large"), _BART_KEYS,
        "fairseq reports #3474; examples/multilingual; transformers' tokenizer", _MBART_START,
    ),
    PublishedModel(
        "m2m-100", 128004, M2M_100, "__{}__", (_M2M_FILLERS,),
        (MULTILINGUAL,), ("transformer_wmt_en_de_big",), _PRE_NORM_KEYS,
        "fairseq reports #4533 and #3147; transformers' tokenizer. The fillers' spelling is unconfirmed",
    ),
    PublishedModel(
        "nllb-200", 256001, NLLB_200, "__{}__", (DATA_TAGS,),
        (MULTILINGUAL,), ("transformer",), _PRE_NORM_KEYS,
        "fairseq reports #4557; its nllb branch", ("an", "▁n", "▁m"),
    ),
    # The cnn and xsum releases have no <mask>.
    PublishedModel(
        "bart-large", 50264, (), "", ((MASK,), ()),
        ("denoising",), ("bart_",), _BART_KEYS, "fairseq reports #2804 and #3429; the transformers versions",
    ),
    PublishedModel(
        "bart-base", 51200, (), "", ((MASK,),),
        ("denoising",), ("bart_",), _BART_KEYS, "fairseq reports #2804 and #3429",
    ),
    PublishedModel(
        "roberta", 50264, (), "", ((MASK,),),
        ("masked_lm",), ("roberta",), _ROBERTA_KEYS, "the transformers version",
    ),
    PublishedModel(
        "xlm-r", 250001, (), "", ((MASK,),),
        ("multilingual_masked_lm", "masked_lm"), ("roberta", "xlm"), _ROBERTA_KEYS,
        "the transformers version", _MBART_START,
    ),
)  # fmt: skip


def published_by_name(name: str) -> PublishedModel | None:
    """`mbart.cc25`, `mbart_cc25` and `cc25` all name one family."""
    wanted = "".join(filter(str.isalnum, name.lower()))
    wanted = {"cc25": "mbartcc25", "nllb": "nllb200", "m2m": "m2m100"}.get(wanted, wanted)
    return next((family for family in PUBLISHED if family.name.replace("-", "") == wanted), None)


def recognise_published(settings: Mapping[str, Any], names: Collection[str], rows: int) -> PublishedModel | None:
    return next((family for family in PUBLISHED if family.describes(settings, names, rows)), None)


def is_run_by_hub(settings: Mapping[str, Any]) -> bool:
    """True for a BART under `translation` whose texts begin with <s>, as `BARTModel.sample` gives them."""
    is_bart = str(settings.get("arch")).startswith("bart_")
    return is_bart and settings.get("task") == "translation" and bool(settings.get("prepend_bos"))


def as_it_is_run(settings: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Return the settings with `prepend_bos` for a finetune of a published BART, unless they have their own.

    fairseq documents `BARTModel.sample` for those, and bart.large.cnn writes nonsense without its <s>.
    """
    marked = {**settings, "prepend_bos": True}
    published = any(each.word_count == rows for each in PUBLISHED if "bart_" in each.architectures)
    return marked if published and settings.get("prepend_bos") is None and is_run_by_hub(marked) else {**settings}
