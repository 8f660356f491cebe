"""The classes of tokenizer that may serve a model, each as the files that it reads. Ids are the checkpoint's rows."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Callable, NamedTuple

from ...catalog.languages import M2M_100, MBART_50, MBART_CC25, NLLB_200
from ...checkpoint.symbols import MASK, SPECIALS, todays_codes
from ...errors import import_extra
from ..framing import EOS, SOURCE_TAG, TAGS, TARGET_TAG, TEXT, UNK, Framing
from ..sentence_pieces import WORD_START, proto_class
from .merges import keeping_whole, merges_text
from .splitters import Bytes, Pieces, Subwords, Unlike, Words, is_ordinary
from .symbols import OF_SIDE, TOKENIZER_CONFIG, WHOLE_WORDS, with_word_ends
from .tokenizer_json import tokenizer_json, vocabulary_json

MERGES, PIECES, SIDES_PIECES = "merges.txt", "sentencepiece.bpe.model", ("source.spm", "target.spm")
PLAIN = Framing((TEXT, EOS), (TEXT, EOS))
LEADING = Framing((SOURCE_TAG, TEXT, EOS), (TARGET_TAG, TEXT, EOS))
TRAILING = Framing((TEXT, EOS, SOURCE_TAG), (TEXT, EOS, TARGET_TAG), TARGET_TAG)
_NLLB_PIECES = 256_000
_ROLES = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), SPECIALS))
# A language code that occurs in no ordinary text, so that it can be a special token as it is.
_DISTINCT = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")


class Spec(NamedTuple):
    """What a tokenizer must do."""

    # The real tokenizer of the source and, if the model has a decoder for text, of the target.
    sides: Sequence[Words]
    framing: Framing
    # Each language's symbol by its code, and by side the codes of the run.
    languages: Mapping[str, str]
    run: Mapping[str, Sequence[str]]
    # The length of the longest input, and the rows of the folder's input embedding.
    length: int | None
    rows: int


class Sample(NamedTuple):
    """A text of the comparison. `key` is text, text_target, or ids if it is decoded."""

    text: str
    key: str
    side: Words
    # Its pieces that have no row.
    unknown: Sequence[str]


class Limit(NamedTuple):
    """A difference from the real tokenizer that we accept, since no class of transformers is without it."""

    # What the report says if a sample shows it, and which samples may.
    text: str
    covers: Callable[[Sample], bool]
    # False if it concerns only text that the model was never trained on.
    warns: bool = False


class Files(NamedTuple):
    class_name: str
    contents: dict[str, bytes]
    # If `src_lang` and `tgt_lang` choose the languages, the name that they take for each code.
    names: Mapping[str, str] = {}
    limits: Sequence[Limit] = ()
    notes: Sequence[str] = ()


Writer = Callable[[Spec], Files]
_RESPELLS = Limit(
    "The dictionary lacks some pieces. Where fairseq reads <unk> for one, as in {text}, the tokenizer uses others.",
    lambda s: s.key != "ids" and any(map(s.side.has_piece, s.unknown)),
)
_FUSES = Limit(
    "Unknown words that follow each other, as in {text}, become one <unk>.",
    lambda s: len(s.unknown) > 1 and not s.side.path,
)
_KEEPS_LAST_SPACE = Limit(
    "NllbTokenizer makes a token of white space that ends a text, as it does for the published NLLB. Strip your lines.",
    lambda s: s.key != "ids" and s.text[-1].isspace(),
    warns=True,
)
_SOURCE_LABELS = Limit(
    "FSMTTokenizer splits text_target as it does a source. For labels, make a second FSMTTokenizer with the two "
    "languages and the two vocab files swapped.",
    lambda s: s.key == "text_target",
    warns=True,
)
_OF_FSMT = (
    Limit("FSMTTokenizer deletes tabs. Replace them with spaces.", lambda s: "\t" in s.text),
    Limit(
        "FSMTTokenizer may cut an unknown word, as in {text}, where fairseq reads one <unk>.",
        lambda s: bool(s.unknown) and not s.side.path,
    ),
    Limit(
        "FSMTTokenizer normalises punctuation, as WMT19's scripts did and --tokenizer moses does not. So {text} gets "
        "other ids than in fairseq.",
        lambda s: s.key != "ids" and not "".join(s.text.split()).isalnum(),
        warns=True,
    ),
)
_MOSES = "The tokenizer splits text as fairseq's --tokenizer moses does, and needs sacremoses."
_SPACES = "The tokenizer splits text at white space only, as fairseq does without --tokenizer and --bpe."


def files_of(
    spec: Spec | None, class_name: str, contents: dict[str, bytes], options: dict[str, Any], **rest: Any
) -> Files:
    length = {"model_max_length": spec.length} if spec and spec.length else {}
    config = {"tokenizer_class": class_name, "clean_up_tokenization_spaces": False, **length, **options}
    return Files(class_name, {**contents, TOKENIZER_CONFIG: json.dumps(config, indent=2).encode() + b"\n"}, **rest)


def _padded(spec: Spec, tokens: Sequence[str]) -> list[str]:
    """CTranslate2's converter needs a token for each row, and the folder's source embedding may be padded."""
    return [*tokens, *(f"madeupword{row}_" for row in range(len(tokens), spec.rows))]


def _first(spec: Spec, side: str) -> str:
    return next(iter(spec.run[side]), side)


def _names(spec: Spec) -> dict[str, str]:
    """Return the token of each language: its bare code, as transformers has it, unless text could contain that."""
    return {code: code if _DISTINCT.fullmatch(code) else f"__{code}__" for code in spec.languages}


def _is_nllb(spec: Spec) -> bool:
    """True if the model has all of NLLB's languages, or some of them and a SentencePiece model of NLLB's size."""
    side, lacking = spec.sides[0], set(NLLB_200).difference(todays_codes(spec.languages))
    sized = isinstance(side, Pieces) and side.trainer.vocab_size == _NLLB_PIECES
    return not lacking or (sized and len(lacking) < len(NLLB_200))


def generic(spec: Spec) -> Files:
    side = spec.sides[0]
    roles = {**_ROLES, **({"mask_token": MASK} if MASK in side.symbols else {})}
    contents = {"tokenizer.json": tokenizer_json(side, {}, (), spec.framing.source, spec.framing.pair)}
    options = {"model_input_names": ["input_ids", "attention_mask"], **roles}
    notes = [] if side.path else [_SPACES]
    return files_of(spec, "PreTrainedTokenizerFast", contents, options, limits=[_RESPELLS], notes=notes)


def decoding_only(spec: Spec) -> Files:
    return generic(spec)._replace(notes=["The tokenizer only decodes. For labels, pass --sentencepiece-model."])


def _with_languages(spec: Spec, class_name: str, names: dict[str, str], **options: Any) -> Files:
    side, tags = spec.sides[0], list(names.values())
    spelled = {spec.languages[code]: name for code, name in names.items()}
    chosen = {"src_lang": names[_first(spec, "source")], "tgt_lang": names[_first(spec, "target")]}
    frame = [chosen["src_lang"] if item in TAGS else item for item in spec.framing.source]
    options.update(
        chosen, bos_token=SPECIALS[0], extra_special_tokens=tags, mask_token=MASK if MASK in side.symbols else None
    )
    limits = [_RESPELLS, _KEEPS_LAST_SPACE] if _is_nllb(spec) else [_RESPELLS]
    note = (
        f"Choose languages with the tokenizer's src_lang and tgt_lang, which are now {' and '.join(chosen.values())}."
    )
    contents = {"tokenizer.json": tokenizer_json(side, spelled, tags, frame)}
    return files_of(spec, class_name, contents, options, names=names, limits=limits, notes=[note])


def nllb(spec: Spec) -> Files:
    return _with_languages(spec, "NllbTokenizer", _names(spec), legacy_behaviour=spec.framing == TRAILING)


def mbart(spec: Spec) -> Files:
    return _with_languages(spec, "MBartTokenizer", _names(spec))


def mbart50(spec: Spec) -> Files:
    """The class starts only with one of its own languages, so a code such as `de` gets its name there, `de_DE`."""
    own = {name.partition("_")[0]: name for name in MBART_50 if name not in spec.languages}
    return _with_languages(spec, "MBart50Tokenizer", {code: own.get(code, n) for code, n in _names(spec).items()})


def m2m100(spec: Spec) -> Files:
    side = spec.sides[0]
    assert isinstance(side, Pieces)
    words = side.symbols[: side.symbols.index(spec.languages[M2M_100[0]])]
    tags = [f"__{code}__" for code in M2M_100]
    options = {
        **{"src_lang": _first(spec, "source"), "tgt_lang": _first(spec, "target"), "extra_special_tokens": tags},
        "added_tokens_decoder": _special({**dict(enumerate(SPECIALS)), **dict(enumerate(tags, len(words)))}),
        "num_madeup_words": spec.rows - len(words) - len(tags),
    }
    contents = {"vocab.json": vocabulary_json(words), PIECES: side.model.data}
    return files_of(spec, "M2M100Tokenizer", contents, options, names={code: code for code in M2M_100})


def _special(tokens: Mapping[int, str]) -> dict[str, Any]:
    return {str(row): {"content": token, "special": True, "normalized": False} for row, token in tokens.items()}


def _word_model(side: Words) -> bytes:
    """Return a SentencePiece model that cuts text at white space and nowhere else."""
    library, proto = import_extra("sentencepiece", "transformers"), proto_class()()
    with tempfile.TemporaryDirectory() as folder:
        spaces = (code for code in range(0x3001) if chr(code).isspace() and code != 0x20)
        (rules := Path(folder, "rules")).write_text("".join(f"{code:X}\t20\n" for code in spaces))
        library.set_min_log_level(2)
        spec = type(proto).FromString(library.SentencePieceNormalizer(rule_tsv=str(rules)).serialized_model_proto())
    proto.normalizer_spec.precompiled_charsmap = spec.normalizer_spec.precompiled_charsmap
    proto.trainer_spec.model_type = proto.trainer_spec.WORD
    proto.pieces.add(piece=UNK, type=proto.SentencePiece.UNKNOWN)
    for word in dict.fromkeys(filter(is_ordinary, side.symbols)):
        proto.pieces.add(piece=WORD_START + word)
    return bytes(proto.SerializeToString())


def _beginning_with(model: bytes, tag: str) -> bytes:
    """Return the model with `tag` as its <s>, which SentencePiece can put before each text. Appended fields merge."""
    more = proto_class()()
    more.pieces.add(piece=tag, type=more.SentencePiece.CONTROL)
    more.trainer_spec.bos_piece = tag
    return model + bytes(more.SerializeToString())


def marian(spec: Spec) -> Files:
    """It runs SentencePiece itself, with a model and a dictionary for each side."""
    names = {spec.languages[code]: name for code, name in _names(spec).items()}
    models = [side.model.data if isinstance(side, Pieces) else _word_model(side) for side in spec.sides]
    source, target = (
        [names.get(s) or (WORD_START + s if is_ordinary(s) and not side.path else s) for s in side.symbols]
        for side in spec.sides
    )
    codes = [_first(spec, TAGS.get(frame[0], side)) for side, frame in zip(spec.run, spec.framing)]
    options = {"separate_vocabs": True, "source_lang": codes[0], "target_lang": codes[1], "bos_token": SPECIALS[0]}
    notes = [] if spec.sides[0].path else [_SPACES]
    options.update({} if spec.sides[0].path else {WHOLE_WORDS: True})
    if spec.framing != PLAIN:
        tags = [names[spec.languages[code]] for code in codes]
        models = [_beginning_with(model, tag) for model, tag in zip(models, tags)]
        special = {**dict(enumerate(SPECIALS)), target.index(tags[1]): tags[1]}
        options.update(sp_model_kwargs={"add_bos": True}, added_tokens_decoder=_special(special))
        options.update(extra_special_tokens=tags[1:])
        notes.append(f"The tokenizer puts {tags[0]} before every source and {tags[1]} before every target.")
    vocabularies = {"vocab.json": vocabulary_json(_padded(spec, source)), OF_SIDE["target"][1]: vocabulary_json(target)}
    contents = {**vocabularies, **dict(zip(SIDES_PIECES, models))}
    return files_of(spec, "MarianTokenizer", contents, options, limits=[_FUSES], notes=notes)


def _moses_merges(side: Words) -> bytes:
    if side.moses and not (side.moses.escapes and side.moses.splits_dashes):
        raise Unlike("it escapes quotes and splits at hyphens, and the model's text was not split so.")
    return (
        side.codes.text() if isinstance(side, Subwords) else merges_text(keeping_whole(side.symbols[len(SPECIALS) :]))
    )


def fsmt(spec: Spec) -> Files:
    source, target = (with_word_ends(side.symbols) for side in spec.sides)
    vocabularies = {OF_SIDE["source"][0]: _padded(spec, source), OF_SIDE["target"][0]: target}
    contents = {MERGES: _moses_merges(spec.sides[0]), **{name: vocabulary_json(v) for name, v in vocabularies.items()}}
    options = {"langs": [_first(spec, side) for side in spec.run]}
    # With one dictionary and one file of codes, only the rules of the two languages can set the sides apart.
    apart = source != target or spec.sides[0].path != spec.sides[1].path
    limits = [_SOURCE_LABELS, *_OF_FSMT] if apart else _OF_FSMT
    return files_of(spec, "FSMTTokenizer", contents, options, limits=limits, notes=[_MOSES])


def biogpt(spec: Spec) -> Files:
    (side,) = spec.sides
    contents = {MERGES: _moses_merges(side), "vocab.json": vocabulary_json(with_word_ends(side.symbols))}
    return files_of(spec, "BioGptTokenizer", contents, {"sep_token": spec.framing.source[0]}, notes=[_MOSES])


def speech_to_text(spec: Spec) -> Files:
    (side,) = spec.sides
    assert isinstance(side, Pieces)
    return files_of(
        spec, "Speech2TextTokenizer", {PIECES: side.model.data, "vocab.json": vocabulary_json(side.symbols)}, {}
    )


def _for_languages(spec: Spec, alike: bool) -> Iterator[Writer]:
    side, codes = spec.sides[0], todays_codes(spec.languages)
    choosing: list[Writer] = []
    if alike and isinstance(side, Pieces) and spec.framing in (LEADING, TRAILING):
        choosing = [nllb if side.is_bpe else mbart50 if spec.framing == LEADING else mbart]
        choosing[:0] = [m2m100] if codes == M2M_100 and spec.framing == LEADING else []
    leading = all(frame[0] in TAGS and frame[1:] == PLAIN.source for frame in spec.framing[:2])
    one_pair = all(len(each) == 1 for each in spec.run.values())
    fixed: list[Writer] = [marian] if leading and one_pair and not (side.moses or isinstance(side, Bytes)) else []
    # The users of a published model expect its class.
    published = _is_nllb(spec) or any(set(each) <= set(codes) for each in (MBART_CC25, M2M_100))
    published |= choosing == [mbart50] and set(codes) <= set(MBART_50)
    yield from [*choosing, *fixed] if published else [*fixed, *choosing]


def writers_for(spec: Spec) -> Iterator[Writer]:
    """Yield the classes that may do what `spec` says, the best first."""
    first, last = spec.sides[0], spec.sides[-1]
    alike = first is last or (first.symbols == last.symbols and first.path == last.path)
    if type(first) is not type(last):
        return
    if TAGS.keys() & {*spec.framing.source, *spec.framing.target}:
        yield from _for_languages(spec, alike)
    elif first.moses:
        if spec.framing == PLAIN and len(spec.sides) == 2:
            yield fsmt
        elif spec.framing.source[1:] == (TEXT,):
            yield biogpt
    elif spec.framing == PLAIN and len(spec.sides) == 2 and (isinstance(first, Pieces) or not (alike or first.path)):
        yield marian
    elif alike:
        yield generic
