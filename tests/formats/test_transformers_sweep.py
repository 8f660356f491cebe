"""Drawn models in transformers. TRANSFORMERS_DRAWS=300, or 100:200, says which seeds are drawn."""

import collections
import os

import pytest
from support import transformers_draws
from support.processes import run

SEEDS = range(*map(int, os.environ.get("TRANSFORMERS_DRAWS", "40").split(":")))
_AT_ONCE = 50


@pytest.mark.slow
def test_each_drawn_model_is_right_or_refused(tmp_path):
    found = {}
    for start in range(0, len(SEEDS), _AT_ONCE):
        found.update(run(transformers_draws.outcomes, SEEDS[start : start + _AT_ONCE], tmp_path, patches="stock"))
    counts = collections.Counter(outcome[:2] for outcome in found.values())
    print(*(f"{family}: {count} {verdict}" for (family, verdict), count in sorted(counts.items())), sep="\n")
    wrong = [f"seed {seed}: {story}" for seed, (_, verdict, story) in found.items() if verdict == "wrong"]
    assert not wrong, "\n\n".join(wrong)
    assert {family for family, verdict in counts if verdict == "right"} == {family for family, _ in counts}
