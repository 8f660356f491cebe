"""`diff --run` and `export --check`. The models run in a child process, so that ours needs no torch."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..checkpoint.value import Checkpoint, learned
from ..engine.export.job import Job
from ..engine.running.request import CTRANSLATE2, FAIRSEQ, TOLERANCES, TRANSFORMERS, Comparison, Request, Side
from ..errors import UpgradeError
from ..extras import EXTRAS, install_hint
from ..formats.ctranslate2.folder import MODEL
from ..formats.fairseq_file.shards import Disk
from ..formats.transformers.jobs import CONFIG, WEIGHTS
from ..options import TOOL, Options
from ..sources.location import locate, unpacked
from ..sources.opening import read_checkpoint
from ..storage.text import numbered_lines
from .users_code import import_user_dir, loader

# By library, the modules that it needs, with the extra that installs each.
_NEEDS = {
    FAIRSEQ: {"torch": "train", "fairseq": "train"},
    TRANSFORMERS: {"torch": "torch", "transformers": "transformers"},
    CTRANSLATE2: {"ctranslate2": "ctranslate2"},
}
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


def add_arguments(parser: argparse.ArgumentParser, switch: str, purpose: str) -> None:
    parser.add_argument(switch, dest="runs", action="store_true", help=purpose)
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--text", metavar="FILE", help=f"for {switch}: raw text, a sentence on each line")
    given.add_argument("--audio", metavar="FILE", nargs="+", help=f"for {switch}: sound at the model's sample rate")


def add_tokenizers(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--sentencepiece-model", metavar="SOURCE[,TARGET]", help=purpose)
    parser.add_argument("--bpe-codes", metavar="SOURCE[,TARGET]", help="the same, as BPE merges")


def is_ctranslate2(path: str) -> bool:
    return os.path.isfile(os.path.join(path, MODEL)) and os.path.isfile(os.path.join(path, CONFIG))


def fairseq_side(checkpoint: Checkpoint, name: str, options: Options) -> Side:
    dtypes = {tensor.dtype for tensor in learned(checkpoint.weights).values() if tensor.shape[1:]} & TOLERANCES.keys()
    return Side(FAIRSEQ, checkpoint.path, name, max(dtypes, key=TOLERANCES.__getitem__, default="float32"), options)


def side_of(path: str, name: str, options: Options | None = None) -> Side:
    """Return whatever the user names as a model in its own library."""
    if is_ctranslate2(local := unpacked(path)[0]):
        return Side(CTRANSLATE2, local, name)
    found = locate(path, Disk()).path
    folder = os.path.dirname(found) if os.path.basename(found) in (CONFIG, *WEIGHTS) else found
    if CONFIG in (names := Disk().names_in(folder)) and any(each in names for each in WEIGHTS):
        return Side(TRANSFORMERS, folder or os.curdir, name)
    return fairseq_side(read_checkpoint(path), name, options or Options.of({}, TOOL))._replace(path=path)


def request_for(arguments: argparse.Namespace, job: Job, switch: str) -> Request | None:
    """Return the input that the arguments ask for, or None if nothing is to be run. Its sides are still empty."""
    text, audio = arguments.text, arguments.audio or []
    if job.sentencepiece_model and job.bpe_codes:
        raise UpgradeError("a model has one tokenizer. Pass either --sentencepiece-model or --bpe-codes.")
    if not arguments.runs:
        if text is not None or audio:
            raise UpgradeError(f"--{'audio' if audio else 'text'} is input for {switch}. Add that, or leave it out.")
        return None
    lines = list(numbered_lines(text)) if text is not None else []
    if text is not None and not lines:
        raise UpgradeError("it has no text. Put a sentence on each line, or leave out --text.", path=text)
    for path in audio:
        if not os.path.isfile(path):
            raise UpgradeError("no such file. Check the path.", path=path)
        if not os.path.getsize(path):
            raise UpgradeError("it is empty. Name a recording, or leave out --audio.", path=path)
    return Request((), text, lines, audio, job.sentencepiece_model, job.bpe_codes, job.user_dir)


def require(libraries: Iterable[str], request: Request) -> None:
    """Refuse with the one line that installs all that is missing."""
    needs = {module: extra for each in sorted(libraries, reverse=True) for module, extra in _NEEDS[each].items()}
    needs.update({"soundfile": "audio"} if request.audio else {})
    if absent := [module for module in needs if importlib.util.find_spec(module) is None]:
        packages = dict.fromkeys(package for module in absent for package in EXTRAS[needs[module]])
        raise UpgradeError(f"running the models needs {' and '.join(absent)}. {install_hint(*packages)}", path="")


def answer(request: Request) -> Comparison:
    """Compare in this process, which then has torch and the plugin."""
    try:
        importlib.import_module("torchaudio")
    except Exception:  # one that was built for another torch would stop transformers too, which can do without
        sys.modules["torchaudio"] = None  # type: ignore[assignment]
    from ..engine.running.comparing import compare

    if request.user_dir:
        import_user_dir(request.user_dir)
    return compare(request, loader)


def serve(path: str) -> None:
    """Replace the request in the file by its answer, or by a refusal's problems and path."""
    try:
        outcome: object = answer(pickle.loads(Path(path).read_bytes()))
    except UpgradeError as error:
        outcome = [error.problems, error.path]
    Path(path).write_bytes(pickle.dumps(outcome))


def in_a_child(request: Request) -> Comparison:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "request")).write_bytes(pickle.dumps(request))
        words = [sys.executable, "-c", _START, str(file), *sys.path]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        outcome = pickle.loads(file.read_bytes())
    if isinstance(outcome, Comparison):
        return outcome
    if isinstance(outcome, list):
        raise UpgradeError(*outcome[0], path=outcome[1] or "")
    if done.returncode < 0:
        problem = f"signal {-done.returncode} ended the run of the models."
        raise UpgradeError(f"{problem} Each needs the memory for its weights in float32.", path="")
    raise RuntimeError(f"the run of the models failed:\n{done.stderr[-4000:]}")


def run(request: Request, sides: Sequence[Side]) -> Comparison:
    require([side.library for side in sides], request)
    return in_a_child(request._replace(sides=sides))
