"""Shell scripts whose Python commands are forked from the warm server, in place of starting cold."""

import os
import subprocess
import tempfile

import pytest
from torch.distributed.run import parse_args

from support.commands import fairseq, tool


def _torchrun(*words):
    parsed = parse_args(words)
    assert parsed.no_python
    words, ranks = parsed.training_script_args, int(parsed.nproc_per_node)
    if parsed.training_script == "recipes/stock_train.py":
        with pytest.raises(AssertionError, match="Traceback") as failure:
            fairseq("train", *words, ranks=ranks, patches="cpu")
        return str(failure.value)
    return fairseq(
        {"fairseq-train": "train", "fairseq-hydra-train": "hydra_train"}[parsed.training_script], *words, ranks=ranks
    )


COMMANDS = {
    "torchrun": _torchrun,
    "fairseq-preprocess": lambda *words: fairseq("preprocess", *words),
    "fairseq-generate": lambda *words: fairseq("generate", *words),
    "fairseq-eval-lm": lambda *words: fairseq("eval_lm", *words),
    "fairseq-ckpt-upgrade": tool,
}
# Each command becomes a function that sends its words to us, and prints our answer.
_STAND_IN = """
{name}() {{
  local answer
  {{ printf '%s\\037' {name} "$@"; echo; }} >&{requests}
  IFS= read -r -d '' answer || exit 1
  printf %s "$answer"
}}
export -f {name}
"""


def bash(script, *arguments, cwd):
    """All that it printed. COMMANDS run in the tests' working folder, and must succeed."""
    ours, theirs = os.pipe()
    functions = "".join(_STAND_IN.format(name=name, requests=theirs) for name in COMMANDS)
    words = ["bash", "-c", functions + script, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log, open(ours) as requests:
        streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "pass_fds": [theirs]}
        with subprocess.Popen(words, cwd=cwd, text=True, **streams) as shell:
            os.close(theirs)
            for line in requests:
                name, *given = line.split("\x1f")[:-1]
                print(COMMANDS[name](*given), end="\0", file=shell.stdin, flush=True)
        log.seek(0)
        output = log.read()
    assert shell.returncode == 0, output[-4000:]
    return output
