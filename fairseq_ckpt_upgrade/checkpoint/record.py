"""What we add to a file, as versioned plain data. docs/file-formats.md specifies it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from ..errors import UpgradeError
from . import seal
from .flat_layout import Member, ParameterBlock
from .seal import Seal
from .symbols import Vocabulary

RECORD_KEY = "fairseq_ckpt_upgrade"
PLACEMENT_KEY = "fairseq_ckpt_upgrade_placement"
RECORD_VERSION = 1
# How the origin of a training run's save begins.
RUN_PREFIX = "run-"
# Optional parts, each with a version of its own.
_ADDED = ("moved_settings", "written_with")


@dataclass
class Provenance:
    written_by: str
    # The same in all shards of one save, and in its conversions that change no value.
    origin: str
    rules: list[str] = field(default_factory=list)
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)
    # What a transformers model had and fairseq has no place for: plain data and small tensors.
    foreign: dict[str, Any] = field(default_factory=dict)
    # By side, of the matrix whose rows the symbols name.
    seals: dict[str, Seal] = field(default_factory=dict)
    # Stored settings at which stock fairseq would stop, by their places.
    moved_settings: dict[str, Any] = field(default_factory=dict)
    # The files that were written with this one, each with a digest of its content.
    written_with: dict[str, str] = field(default_factory=dict)

    def to_data(self, with_symbols: bool = True) -> dict[str, Any]:
        """Of a shard set, only the first file has the symbols. The seals of its files add up."""
        # Words are one JSON string, since fairseq walks every list in a checkpoint at each save and load.
        texts: dict[tuple[str, ...], str] = {}
        vocabularies = {}
        for side, known in self.vocabularies.items() if with_symbols else ():
            if known.words is not None and known.words not in texts:
                texts[known.words] = json.dumps(known.words, ensure_ascii=False, separators=(",", ":"))
            vocabularies[side] = {
                "word_count": known.word_count,
                "words": None if known.words is None else texts[known.words],
                "languages": list(known.languages),
                "tail": list(known.tail),
            }
        sealed = {side: [f"{total:x}" for total in totals] for side, totals in self.seals.items()}
        return {
            "format_version": RECORD_VERSION,
            "written_by": self.written_by,
            "origin": self.origin,
            "rules": list(self.rules),
            "vocabularies": vocabularies,
            "ties": dict(self.ties),
            "foreign": self.foreign if with_symbols else {},
            **{
                key: {"version": 1, "values": dict(held)}
                for key in _ADDED
                if with_symbols and (held := vars(self)[key])
            },
            **({"seals": {"version": seal.VERSION, "sides": sealed}} if sealed else {}),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Provenance:
        check_version(data)
        texts = {known["words"] for known in data["vocabularies"].values()} - {None}
        words = {text: _strings(json.loads(text)) for text in texts}
        vocabularies = {}
        for side, stored in data["vocabularies"].items():
            appended = _strings(stored["languages"]), _strings(stored["tail"])
            vocabularies[str(side)] = Vocabulary(int(stored["word_count"]), words.get(stored["words"]), *appended)
        if any(known.words is not None and len(known.words) != known.word_count for known in vocabularies.values()):
            raise ValueError("the recorded words disagree with their count")
        ties = {str(alias): str(name) for alias, name in data["ties"].items()}
        writer, origin, rules = str(data["written_by"]), str(data["origin"]), list(_strings(data["rules"]))
        added = {key: dict(data[key]["values"]) for key in _ADDED if data.get(key, {}).get("version") == 1}
        return cls(writer, origin, rules, vocabularies, ties, dict(data["foreign"]), read_seals(data), **added)


def read_seals(data: dict[str, Any]) -> dict[str, Seal]:
    """None where the record has none, or has a later kind."""
    stored = data.get("seals") or {}
    sides = stored["sides"] if stored.get("version") == seal.VERSION else {}
    return {str(side): tuple(int(total, 16) for total in totals) for side, totals in sides.items()}


def _strings(values: Any) -> tuple[str, ...]:
    return tuple(map(str, values))


def check_version(data: dict[str, Any]) -> None:
    if data["format_version"] != RECORD_VERSION:
        raise UpgradeError(
            f"it has fairseq_ckpt_upgrade's record in format {data['format_version']}, and this release reads "
            f"format {RECORD_VERSION}. Install a newer release."
        )


@dataclass
class Placement:
    """How one file is laid out: its place in a shard set, and its optimizer's parameters."""

    # Rank and count.
    shard: tuple[int, int] | None = None
    optimizer_blocks: list[ParameterBlock] | None = None
    # `entries`, `group` and `extras`, where no order is known that stock fairseq would read rightly.
    optimizer_by_name: dict[str, Any] | None = None
    position: tuple[int, int] | None = None

    def to_data(self) -> dict[str, Any]:
        blocks = [
            {"key": block.key, "flattened": block.flattened, "members": [[n, list(s)] for n, s in block.members]}
            for block in self.optimizer_blocks or ()
        ]
        return {
            "format_version": RECORD_VERSION,
            "shard": self.shard and list(self.shard),
            "optimizer_parameters": blocks or None,
            "optimizer_by_name": self.optimizer_by_name,
            "position": self.position and list(self.position),
        }

    @classmethod
    def of_file(cls, content: dict[str, Any]) -> Placement:
        data = content.get(PLACEMENT_KEY)
        if data is None:
            return cls()
        check_version(data)
        blocks = data["optimizer_parameters"] and list(map(_block, data["optimizer_parameters"]))
        return cls(_pair(data["shard"]), blocks, data["optimizer_by_name"], read_position(data["position"]))


def _block(data: dict[str, Any]) -> ParameterBlock:
    members = tuple(Member(str(name), tuple(map(int, shape))) for name, shape in data["members"])
    return ParameterBlock(str(data["key"]), members, bool(data["flattened"]))


def read_position(data: Any) -> tuple[int, int] | None:
    position = _pair(data)
    if position is not None and (position[0] < 1 or position[1] < 0):
        raise ValueError("its recorded position in the data is not valid")
    return position


def _pair(data: Any) -> tuple[int, int] | None:
    return None if data is None else (int(data[0]), int(data[1]))
