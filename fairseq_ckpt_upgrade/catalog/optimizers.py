"""The state that each optimizer class reads: those that fairseq can pick, and torch's own of the same kinds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..checkpoint.scales import SCALES


class Reads(NamedTuple):
    # The keys that each parameter's state must have, and those that it may have.
    needs: tuple[str, ...]
    may_have: tuple[str, ...] = ()
    # Keys that are needed only under a setting of the group, by that setting.
    needs_under: tuple[tuple[str, str], ...] = ()
    # Apex counts steps once, in the group. The other classes count them for each parameter.
    counts_in_group: bool = False
    # Whether a matrix has row and column factors in place of its second moment.
    factors: bool = False

    def needed(self, group: Mapping[str, Any], dimensions: int) -> list[str]:
        """Return the keys for a parameter with this many dimensions."""
        second = ["exp_avg_sq_row", "exp_avg_sq_col"] if dimensions > 1 else ["exp_avg_sq"]
        # Adafactor keeps a first moment even for a `beta1` of 0.
        settings = ((group.get(setting), key) for setting, key in self.needs_under)
        asked = [key for value, key in settings if value is not None and value is not False]
        return [*self.needs, *asked, *(second if self.factors else ())]


AMSGRAD, MAXIMUM = "amsgrad", "max_exp_avg_sq"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_ADAM = Reads(("step", *_MOMENTS), needs_under=((AMSGRAD, MAXIMUM),))
_SCALED_ADAM = Reads(("step", *_MOMENTS), tuple(SCALES.values()))
_APEX = Reads(_MOMENTS, counts_in_group=True)

BY_CLASS = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "FusedAdamV1": _SCALED_ADAM,
    "CPUAdam": _SCALED_ADAM,
    "FusedAdamV2": _APEX,
    "FusedAdam": _APEX,
    "FusedLAMB": _APEX,
    "Adamax": Reads(("step", "exp_avg", "exp_inf")),
    "Adagrad": Reads(("step", "sum")),
    "Adadelta": Reads(("step", "square_avg", "acc_delta")),
    "Adafactor": Reads(("step",), ("RMS",), (("beta1", "exp_avg"),), factors=True),
    "NAG": Reads((), ("momentum_buffer",)),
    "SGD": Reads((), ("momentum_buffer",)),
}
# Settings of a group that an optimizer or a scheduler adds while it runs.
ADDED_TO_GROUPS = ("lr_old", "initial_lr")
# Classes that `--optimizer` names otherwise, in lower case.
KINDS = {
    "adamw": "adam",
    "fusedadam": "adam",
    "fusedadamv1": "adam",
    "fusedadamv2": "adam",
    "cpuadam": "cpu_adam",
    "fusedlamb": "lamb",
}
