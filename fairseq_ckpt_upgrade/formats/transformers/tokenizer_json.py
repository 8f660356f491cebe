"""`tokenizer.json`. The `tokenizers` library writes its steps, and the rows are streamed into them.

The library would need several hundred MiB to hold a vocabulary such as NLLB's.
"""

from __future__ import annotations

import io
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...checkpoint.symbols import MASK, SPECIALS
from ...errors import import_extra
from ...report import few
from ..framing import SECOND, TEXT, UNK
from ..sentence_pieces import WORD_START
from .splitters import Bytes, Pieces, Unlike, Words

# A score that no piece wins with.
_NEVER = -1e9
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def rows_of(tokens: Iterable[str]) -> dict[str, int]:
    return {token: row for row, token in enumerate(tokens)}


def _streamed(stream: io.BytesIO, items: Iterable[str], brackets: str) -> None:
    stream.write(brackets[0].encode())
    stream.writelines(f"{',' if n else ''}{item}".encode() for n, item in enumerate(items))
    stream.write(brackets[1].encode())


def _entries(tokens: Iterable[str]) -> Iterator[str]:
    return (f"{_encode(token)}:{row}" for row, token in enumerate(tokens))


def vocabulary_json(tokens: Iterable[str]) -> bytes:
    """Return a JSON object that gives each token its row."""
    _streamed(stream := io.BytesIO(), _entries(tokens), "{}")
    return stream.getvalue()


def _merges(side: Pieces | Bytes) -> Iterator[tuple[str, str]]:
    """Yield the merges that stay among the rows. The library's BPE can't pass through a piece that has none."""
    if isinstance(side, Bytes):
        known = set(side.symbols)
        kept = [pair for pair in side.codes.merges if known.issuperset((*pair, "".join(pair)))]
        lost = sorted((known & side.codes.made()).difference(map("".join, kept)))
        yield from kept
    else:
        rows = [row for row, score in enumerate(side.scores) if not math.isnan(score)]
        rows.sort(key=side.scores.__getitem__, reverse=True)
        pieces, lost = [side.symbols[row] for row in rows], []
        del rows
        known = set(pieces)
        for piece in pieces:
            cuts = [(piece[:n], piece[n:]) for n in range(1, len(piece)) if piece[:n] in known and piece[n:] in known]
            lost += [piece] if len(piece) > 1 and not cuts and not piece.startswith("<") else []
            yield from cuts
    if lost:
        raise Unlike(f"it can't build {few(lost, 3)}, since its BPE needs a row for each piece on the way.")


def _for_pieces(library: Any, side: Pieces) -> Any:
    steps, spec, fallback = library.normalizers, side.normalizer, side.trainer.byte_fallback
    if side.is_bpe:
        model = library.models.BPE(unk_token=UNK, fuse_unk=True, byte_fallback=fallback)
    else:
        model = library.models.Unigram([(token, 0.0) for token in SPECIALS], SPECIALS.index(UNK), fallback)
    normalizers = [steps.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        normalizers.append(steps.Replace(library.Regex(r"\A +| +\z| +(?= )"), ""))
    elif spec.add_dummy_prefix:  # Metaspace adds none before a space
        normalizers.append(steps.Prepend(" "))
    scheme, tokenizer = "always" if spec.add_dummy_prefix else "never", library.Tokenizer(model)
    tokenizer.normalizer = steps.Sequence(normalizers)
    tokenizer.pre_tokenizer = library.pre_tokenizers.Metaspace(WORD_START, scheme, side.trainer.split_by_whitespace)
    joining = library.decoders.Metaspace(WORD_START, scheme)
    tokenizer.decoder = library.decoders.Sequence([library.decoders.ByteFallback(), joining]) if fallback else joining
    return tokenizer


def _steps(library: Any, side: Words) -> Any:
    """Return a tokenizer that lacks only its rows."""
    if isinstance(side, Pieces):
        return _for_pieces(library, side)
    if isinstance(side, Bytes):
        tokenizer = library.Tokenizer(library.models.BPE(unk_token=UNK))
        tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = library.decoders.ByteLevel()
        return tokenizer
    tokenizer = library.Tokenizer(library.models.WordLevel(unk_token=UNK))
    tokenizer.pre_tokenizer = library.pre_tokenizers.WhitespaceSplit()
    if any(symbol.startswith(WORD_START) for symbol in side.symbols):  # it is only for decoding
        tokenizer.decoder = library.decoders.Metaspace()
    return tokenizer


def tokenizer_json(
    side: Words, names: Mapping[str, str], tags: Collection[str], single: Sequence[str], pair: Sequence[str] = ()
) -> bytes:
    """`names` gives some symbols another spelling, and `tags` are special. `single` and `pair` frame the texts."""
    library = import_extra("tokenizers", "transformers")
    tokens, wanted = [names.get(symbol, symbol) for symbol in side.symbols], {*SPECIALS, MASK, *tags}
    special = {token: row for row, token in enumerate(tokens) if token in wanted}
    tokenizer = _steps(library, side)
    tokenizer.add_special_tokens([library.AddedToken(t, lstrip=t == MASK, normalized=False) for t in special])
    pair = pair or [*single, *(SECOND if item == TEXT else item for item in single)]
    tokenizer.post_processor = library.processors.TemplateProcessing(
        list(single), list(pair), [(token, row) for token, row in special.items() if token in pair]
    )
    document = json.loads(tokenizer.to_str())
    for added in document["added_tokens"]:
        added["id"] = special[added["content"]]
    model = {key: value for key, value in document.pop("model").items() if key not in ("vocab", "merges")}
    stream = io.BytesIO()
    stream.write(f'{_encode(document)[:-1]},"model":{_encode(model)[:-1]},"vocab":'.encode())
    if isinstance(side, Pieces) and not side.is_bpe:
        scores = (_NEVER if math.isnan(score) else score for score in side.scores)
        _streamed(stream, (f"[{_encode(token)},{score!r}]" for token, score in zip(tokens, scores)), "[]")
    else:
        _streamed(stream, _entries(tokens), "{}")
        if isinstance(side, (Pieces, Bytes)):
            stream.write(b',"merges":')
            _streamed(stream, (f"[{_encode(first)},{_encode(second)}]" for first, second in _merges(side)), "[]")
    stream.write(b"}}\n")
    return stream.getvalue()
