"""Our record of how one file is laid out: its place in a shard set, and its optimizer's parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..checkpoint import provenance
from ..layout import Holder, Member

KEY = provenance.KEY + "_placement"


@dataclass
class Placement:
    # Rank and count.
    shard: tuple[int, int] | None = None
    optimizer_holders: list[Holder] | None = None
    # `entries`, `group` and `extras`, where no order is known that stock fairseq would read rightly.
    optimizer_by_name: dict[str, Any] | None = None
    position: tuple[int, int] | None = None

    def to_data(self) -> dict[str, Any]:
        holders = [
            {"key": holder.key, "flattened": holder.flattened, "members": [[n, list(s)] for n, s in holder.members]}
            for holder in self.optimizer_holders or ()
        ]
        return {
            "format_version": provenance.FORMAT_VERSION,
            "shard": self.shard and list(self.shard),
            "optimizer_parameters": holders or None,
            "optimizer_by_name": self.optimizer_by_name,
            "position": self.position and list(self.position),
        }

    @classmethod
    def of_file(cls, content: dict[str, Any]) -> Placement:
        data = content.get(KEY)
        if data is None:
            return cls()
        provenance.check_version(data)
        holders = data["optimizer_parameters"] and [
            Holder(
                str(holder["key"]),
                tuple(Member(str(name), tuple(map(int, shape))) for name, shape in holder["members"]),
                bool(holder["flattened"]),
            )
            for holder in data["optimizer_parameters"]
        ]
        return cls(_pair(data["shard"]), holders, data["optimizer_by_name"], read_position(data["position"]))


def read_position(data: Any) -> tuple[int, int] | None:
    position = _pair(data)
    if position is not None and (position[0] < 1 or position[1] < 0):
        raise ValueError("its recorded position in the data is not valid")
    return position


def _pair(data: Any) -> tuple[int, int] | None:
    return None if data is None else (int(data[0]), int(data[1]))
