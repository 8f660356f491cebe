"""Tokenizers whose ids are the checkpoint's rows, written as the files that their classes read."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ...checkpoint.symbols import MASK, SPECIALS
from ...errors import UpgradeError, import_extra
from ...report import few
from ..sentence_pieces import SentencePieceModel
from .jobs import CONFIG, Export
from .merges import Codes, keeping_whole, merges_text
from .symbols import GOES_ON, OF_SIDE, with_word_ends

TOKENIZER_CONFIG, MERGES, PIECES = "tokenizer_config.json", "merges.txt", "sentencepiece.bpe.model"
SIDES_PIECES = ("source.spm", "target.spm")
# SentencePiece's number for its BPE, and a score that no piece wins with.
BPE, NEVER = 2, -1e9
_ROLES = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), SPECIALS))
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
# Only GPT-2's tokenizer has so many symbols that are numbers.
_MOST_NUMBERS = 20_000
_MOSES_ESCAPES = {"'": "&apos;", '"': "&quot;", "&": "&amp;"}


def rows_of(tokens: Sequence[str]) -> dict[str, int]:
    return {token: row for row, token in enumerate(tokens)}


def name_class(job: Export, class_name: str, **options: Any) -> None:
    length = job.settings.get("max_source_positions") or job.settings.get("max_target_positions")
    common = {"clean_up_tokenization_spaces": False, **({"model_max_length": length} if length else {})}
    job.documents[TOKENIZER_CONFIG] = {"tokenizer_class": class_name, **common, **options}
    job.documents[CONFIG]["tokenizer_class"] = class_name


def refuse_option(job: Export, option: str, reason: str) -> None:
    if path := getattr(job, option):
        raise UpgradeError(f"{reason} Leave out --{option.replace('_', '-')}.", path=path)


def has_symbols(job: Export, *sides: str) -> bool:
    if not (known := all(map(job.tokens, sides))):
        job.report.warnings.append("Its symbols are not known, so no tokenizer was written. Pass --from-dict.")
    return known


def _are_words(job: Export, tokens: Sequence[str]) -> bool:
    """Or else the report says what the tokenizer needs."""
    bpe = str(job.settings.get("bpe") or "")
    if bpe == "sentencepiece" or any(token.startswith("▁") for token in tokens):
        option = "--sentencepiece-model FILE"
    elif bpe or any(token.endswith(GOES_ON) or token.startswith("Ġ") for token in tokens):
        option = "--bpe-codes FILE"
    elif sum(map(str.isdecimal, tokens)) > max(_MOST_NUMBERS, len(tokens) // 2):
        option = "--bpe-codes with GPT-2's vocab.bpe"
    else:
        return True
    job.report.notes.append(f"Its symbols are pieces of words, so no tokenizer was written. Pass {option}.")
    return False


def _tell_of_moses(job: Export, tokens: Sequence[str]) -> None:
    job.report.notes.append("The tokenizer splits text as fairseq's --tokenizer moses does, and needs sacremoses.")
    signs = [
        f"--{key.replace('_', '-')}" for key in ("moses_no_escape", "moses_no_dash_splits") if job.settings.get(key)
    ]
    signs += [
        f"the symbol {bare}" for bare, escape in _MOSES_ESCAPES.items() if bare in tokens and escape not in tokens
    ]
    if signs:
        job.report.warnings.append(
            f"Its text was split otherwise, since it has {signs[0]}. The tokenizer escapes such characters and splits "
            "at hyphens, so text with those gets other ids than in fairseq."
        )


def _word_codes(job: Export, codes: Codes, tokens: Sequence[str]) -> None:
    codes.check_against(job, with_word_ends(tokens))
    job.files[MERGES] = merges_text(codes.merges)
    _tell_of_moses(job, tokens)


def pieces_of(job: Export, tokens: Sequence[str]) -> SentencePieceModel:
    model = SentencePieceModel(str(job.sentencepiece_model))
    model.check_against(tokens)
    return model


def add_for_translation(job: Export, languages: Sequence[str]) -> None:
    """`words </s>`, with a dictionary for each side."""
    if not has_symbols(job, "source", "target"):
        return
    source, target = job.tokens("source"), job.tokens("target")
    if job.sentencepiece_model:
        job.files.update(dict.fromkeys(SIDES_PIECES, Path(pieces_of(job, source).path).read_bytes()))
        job.documents.update({"vocab.json": rows_of(source), OF_SIDE["target"][1]: rows_of(target)})
        name_class(job, "MarianTokenizer", separate_vocabs=True, source_lang=languages[0], target_lang=languages[1])
        return
    if job.bpe_codes and (codes := Codes(job.bpe_codes)).of_bytes and not any(t.endswith(GOES_ON) for t in source):
        if source != target:
            refuse_option(job, "bpe_codes", "its tokenizer, GPT-2's, has one dictionary, and the model two.")
        add_for_one_side(job, "source", ["A", "</s>"])
        return
    if job.bpe_codes:
        _word_codes(job, codes, source)
    elif _are_words(job, [*source, *target]):
        job.files[MERGES] = merges_text(keeping_whole(source[len(SPECIALS) :]))
        _tell_of_moses(job, source)
    else:
        return
    job.documents.update({OF_SIDE[side][0]: rows_of(with_word_ends(job.tokens(side))) for side in OF_SIDE})
    name_class(job, "FSMTTokenizer", langs=list(languages))


def _by_merges(job: Export, rows: dict[str, int], merges: list[Any], made: Iterable[str]) -> dict[str, Any]:
    """`made` are the pieces that the whole list of merges makes."""
    if lost := sorted((rows.keys() & made) - set(map("".join, merges))):
        job.report.warnings.append(
            f"The tokenizer can't build {few(lost)}: it needs a row for each piece on the way, and the dictionary "
            "lacks some. Text with those gets other ids than in fairseq."
        )
    return {"type": "BPE", "vocab": rows, "merges": merges, "unk_token": SPECIALS[3]}


def _by_bytes(job: Export, codes: Codes, tokens: Sequence[str]) -> dict[str, Any]:
    rows = rows_of(codes.pieces_for(job, tokens))
    codes.check_against(job, rows)
    merges = [list(pair) for pair in codes.merges if {*pair, "".join(pair)} <= rows.keys()]
    model = _by_merges(job, rows, merges, map("".join, codes.merges))
    return {"model": model, "pre_tokenizer": _BYTES, "decoder": _BYTES}


def _by_pieces(job: Export, tokens: Sequence[str]) -> dict[str, Any]:
    pieces, rows = pieces_of(job, tokens), rows_of(tokens)
    scores = {token: pieces.scores[token] for token in tokens[len(SPECIALS) :] if token in pieces.scores}
    if pieces.proto.trainer_spec.model_type == BPE:
        merges = import_extra("transformers.tokenization_utils_base", "transformers").generate_merges(rows, scores)
        model = {**_by_merges(job, rows, merges, (piece for piece in scores if len(piece) > 1)), "fuse_unk": True}
    else:
        model = {"type": "Unigram", "vocab": [[token, scores.get(token, NEVER)] for token in tokens], "unk_id": 3}
    table = base64.b64encode(pieces.proto.normalizer_spec.precompiled_charsmap).decode()
    steps: list[dict[str, Any]] = [{"type": "Precompiled", "precompiled_charsmap": table}] * bool(table)
    steps.append({"type": "Replace", "pattern": {"Regex": "^ +| +$| +(?= )"}, "content": ""})
    normalizer = {"type": "Sequence", "normalizers": steps}
    return {"model": model, "normalizer": normalizer, "pre_tokenizer": _METASPACE, "decoder": _METASPACE}


def by_words(tokens: Sequence[str]) -> dict[str, Any]:
    """It takes text that is split already, and joins SentencePiece's pieces in what it decodes."""
    model = {"type": "WordLevel", "vocab": rows_of(tokens), "unk_token": SPECIALS[3]}
    decoder = _METASPACE if any(token.startswith("▁") for token in tokens) else None
    return {"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}, "decoder": decoder}


def add_steps(job: Export, side: str, steps: dict[str, Any], single: Sequence[str], pair: Sequence[str] = ()) -> None:
    """`single` and `pair` list the texts, `A` and `B`, among the special symbols."""
    rows = rows_of(job.tokens(side))
    special = [token for token in (*SPECIALS, MASK) if token in rows]
    plain = dict.fromkeys(("single_word", "rstrip", "normalized"), False)

    def template(items: Sequence[str]) -> list[dict[str, Any]]:
        return [{"SpecialToken" if item in special else "Sequence": {"id": item, "type_id": 0}} for item in items]

    job.documents["tokenizer.json"] = {
        "version": "1.0",
        "added_tokens": [{"id": rows[t], "content": t, "special": True, "lstrip": t == MASK, **plain} for t in special],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": template(single),
            "pair": template(pair or [*single, *("B" if item == "A" else item for item in single)]),
            "special_tokens": {token: {"id": token, "ids": [rows[token]], "tokens": [token]} for token in special},
        },
        **steps,
    }
    roles = {**_ROLES, **({"mask_token": MASK} if MASK in rows else {})}
    name_class(job, "PreTrainedTokenizerFast", model_input_names=["input_ids", "attention_mask"], **roles)


def add_for_one_side(job: Export, side: str, single: Sequence[str], pair: Sequence[str] = ()) -> None:
    if not has_symbols(job, side):
        return
    tokens = job.tokens(side)
    if job.sentencepiece_model:
        add_steps(job, side, _by_pieces(job, tokens), single, pair)
    elif job.bpe_codes and (codes := Codes(job.bpe_codes)).of_bytes:
        add_steps(job, side, _by_bytes(job, codes, tokens), single, pair)
    elif job.bpe_codes:
        if list(single[1:]) != ["A"]:
            refuse_option(job, "bpe_codes", "transformers has no tokenizer that follows such codes for this model.")
        _word_codes(job, codes, tokens)
        job.documents["vocab.json"] = rows_of(with_word_ends(tokens))
        name_class(job, "BioGptTokenizer", sep_token=single[0])
    elif _are_words(job, tokens):
        add_steps(job, side, by_words(tokens), single, pair)
        job.report.notes.append("The tokenizer splits text at white space, as fairseq does without --bpe.")


def add_for_sentences(job: Export) -> None:
    """As the stored task frames one sentence and a pair, or else as RoBERTa's pretraining does."""
    framed = job.settings.get("task") in ("sentence_prediction", "sentence_ranking")
    ids = [job.settings.get(key) for key in ("init_token", "separator_token")] if framed else [0, 2]
    first, between = ([] if each is None else SPECIALS[each : each + 1] for each in ids)
    add_for_one_side(job, "source", [*first, "A", "</s>"], [*first, "A", "</s>", *between, "B", "</s>"])
