"""A folder in CTranslate2. It has no tokenizer, so it gets the other side's pieces, called as our manual says."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UpgradeError, import_extra
from ...formats.ctranslate2.folder import BLANK, MODEL
from ...formats.framing import EOS, PAD
from . import runner
from .request import FAIRSEQ, TOLERANCES, Request, Side
from .runner import Case, Runner, Tokens

_NO_LIMIT = 1024


def _stored_dtype(path: Path) -> str:
    """Return the narrowest type among the file's variables. The library tells only what it computes in."""
    types, found = ("float32", "int8", "int16", "int32", "float16", "bfloat16"), set()
    with open(path, "rb") as file:

        def number(size: int) -> int:
            return int.from_bytes(file.read(size), "little")

        number(4)  # the version, before the specification's name and revision
        file.seek(number(2) + 4, 1)
        for _ in range(number(4)):
            file.seek(number(2), 1)
            rank = number(1)
            file.seek(4 * rank, 1)
            dtype = types[number(1)]
            found.update([dtype] if rank else [])
            file.seek(number(4), 1)
    return next(name for name in ("int8", "bfloat16", "int16", "float16", "float32") if name in found)


class InCTranslate2(Runner):
    def __init__(self, side: Side, request: Request) -> None:
        super().__init__(side, request)
        self.library, folder = import_extra("ctranslate2", "ctranslate2"), Path(side.path)
        self.library.set_log_level(40)
        self.config = json.loads((folder / "config.json").read_bytes())
        self.kinds = (runner.TRANSLATES if "decoder_start_token" in self.config else runner.CONTINUES,)
        self.limits = dict.fromkeys(("source", "target"), _NO_LIMIT)
        self._own: dict[str, list[str]] = {}
        for each in ("source", "target"):
            paths = [folder / f"{start}vocabulary.json" for start in ("shared_", f"{each}_", "")]
            self._own[each] = json.loads(next(filter(Path.exists, paths), paths[1]).read_bytes())
        self.symbols = {
            each: [PAD if (n, s) == (1, BLANK) else s for n, s in enumerate(own)] for each, own in self._own.items()
        }

    def load(self) -> None:
        make = self.library.Translator if self.kinds == (runner.TRANSLATES,) else self.library.Generator
        self.model = make(self.side.path)
        # Without MKL, the library computes an int16 folder in int8.
        types = _stored_dtype(Path(self.side.path, MODEL)), self.model.compute_type.split("_")[0]
        self.dtype = max(types, key=TOLERANCES.__getitem__)

    def load_in_floats(self) -> str | None:
        if not self.model.compute_type.startswith("int"):
            return None
        make, self.model = type(self.model), None
        self.model = make(self.side.path, compute_type="float32")
        return (
            f"{self.side.name} agrees under compute_type='float32', so CTranslate2's {self.dtype} arithmetic is what "
            "differs. It can overflow on a CPU without VNNI. Set CT2_USE_MKL=1 here and where you deploy, or export "
            "without --quantization."
        )

    def _spelled(self, side: str, rows: list[int]) -> list[str]:
        return [self._own[side][row] for row in rows]

    def _added(self, side: str, key: str, switch: str = "") -> list[str]:
        """Return the token that the folder adds by itself, if it does."""
        token = self.config.get(key) if not switch or self.config.get(switch) else None
        return [] if token is None else self.named(side, self.rows(side, [token]))

    def frame(self, case: Case) -> Tokens:
        if self.kind == runner.CONTINUES:
            return {"start": [*self._added("target", "bos_token"), *self._known("target", case.pieces["source"])]}
        first, last = (self._added("source", f"{end}_token", f"add_source_{end}") for end in ("bos", "eos"))
        begins = self._added("target", "decoder_start_token")
        if not (case.tokens or begins):
            problem = "its caller places the languages, and it can't say how. Compare it with the fairseq file."
            raise UpgradeError(problem, path=self.side.name)
        source = case.tokens.get("source") or [*first, *case.pieces["source"], EOS]
        start = case.tokens.get("start") or begins
        # A folder from a fairseq file must add the </s> that its task has outermost. Others add what they say.
        ours = self._own["target"][1] == BLANK and any(side.library == FAIRSEQ for side in self.request.sides)
        source = source[:-1] if source[-1] == EOS and (ours or last) else source
        start = start[1:] if (start[0] == EOS if ours else begins) else start
        source = source[len(first) :] if source[:1] == first and not ours else source
        tokens = {"source": [*first, *self._known("source", source), *last]}
        tokens["start"] = [*begins, *self._known("target", start)]
        return {**tokens, "target": self._known("target", case.pieces.get("target", []))}

    def _known(self, side: str, symbols: list[str]) -> list[str]:
        return self.named(side, self.rows(side, symbols))

    def _translate(self, source: list[int], target: list[int], length: int, **options: Any) -> Any:
        config = self.config
        source = source[bool(config.get("add_source_bos")) : -1 if config.get("add_source_eos") else None]
        prefix = self._spelled("target", target[config["decoder_start_token"] is not None :])
        options.update(beam_size=1, max_input_length=0, min_decoding_length=0, max_decoding_length=length)
        return self.model.translate_batch([self._spelled("source", source)], [prefix], **options)[0]

    def search(self, source: Any, start: list[int], steps: int, hidden: list[int]) -> list[int]:
        options = {
            "suppress_sequences": [[token] for token in self._spelled("target", hidden)],
            "return_end_token": True,
        }
        if self.kind == runner.CONTINUES:
            prompt = self._spelled("target", start)
            found = self.model.generate_batch([prompt], max_length=steps, include_prompt_in_result=False, **options)
            return found[0].sequences_ids[0][:steps]
        tokens = self._translate(source, start, len(start) - 1 + steps, **options).hypotheses[0]
        rows = {token: row for row, token in reversed(list(enumerate(self._own["target"])))}
        return [rows[token] for token in tokens[len(start) - 1 :]]

    def score(self, source: Any, target: list[int]) -> Any:
        if self.kind == runner.CONTINUES:
            return np.array(self.model.forward_batch([target]))[0]
        steps = self._translate(source, target, len(target), return_logits_vocab=True).logits[0]
        return np.stack([np.array(step).ravel() for step in steps])
