"""What the probe found, as causes with their fixes."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from ... import __version__
from ...engine.export.job import Job
from ...errors import printable
from ...extras import EXTRAS, FAIRSCALE, HYDRA, OMEGACONF, install_hint
from ...plugin.compat.patching import OTHER_VERSION
from ...plugin.compat.versions import untested
from ..main import FOUND
from ..printing import say, table

EXAMPLES = ("doctor",)
_SWITCH = "FAIRSEQ_CKPT_UPGRADE_STARTUP"
_PACKAGE = Path(__file__).parents[2]
# It ends the path, and the working folder is off it, as for fairseq-train.
_START = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from fairseq_ckpt_upgrade.commands.doctor.probe import main; main(sys.argv[2])"
)
_FORKS = ("fairseq-fixed", "fairseq-built")
_DISTRIBUTIONS = {"hydra": HYDRA, "omegaconf": OMEGACONF, "yaml": "PyYAML", "sklearn": "scikit-learn"}
_REINSTALL_FAIRSEQ = "Install your fairseq again, in this environment and without the installer's cache."


@dataclass
class Diagnosis:
    versions: dict[str, str]
    # Each patch, with why it does not fit, or None.
    patches: dict[str, str | None]
    # Each is a cause and its fix.
    problems: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _probe() -> dict[str, dict[str, Any]]:
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as lines:
        subprocess.run([sys.executable, "-c", _START, str(_PACKAGE.parent), lines.name], capture_output=True)
        return dict(map(json.loads, lines))


def _installed(name: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def _versions(found: dict[str, dict[str, Any]]) -> dict[str, str]:
    versions = {"Python": f"{platform.python_version()} ({sys.executable})", "fairseq_ckpt_upgrade": __version__}
    for name in ("torch", "fairseq", "fairscale", "hydra-core", "omegaconf", "numpy"):
        forks = [fork for fork in _FORKS if name == "fairseq" and _installed(fork)]
        version = found.get(name, {}).get("value") or _installed(forks[0] if forks else name) or "not installed"
        versions[name] = version + "".join(f" ({fork})" for fork in forks)
    versions["start-up hook"] = "on" if found.get("hook", {}).get("value") else "off"
    return {**versions, **({"GPUs": str(found["GPUs"]["value"])} if "value" in found.get("GPUs", ()) else {})}


def _hook_problem() -> tuple[str, str]:
    effect = "Without it, fairseq can't find --user-dir fairseq_ckpt_upgrade by that name."
    if os.environ.get(_SWITCH) == "0":
        return f"The start-up hook is switched off by {_SWITCH}=0. {effect}", f"Run: unset {_SWITCH}"
    fix = "Install this package with pip or uv, and not by PYTHONPATH or --target: the hook is a .pth file."
    return f"The start-up hook is not installed. {effect}", fix


def _fairseq_fix(failure: dict[str, Any], hooked: bool) -> str:
    error, lacking = failure["error"], (failure.get("lacks") or "").partition(".")[0]
    if not hooked and any(sign in error for sign in ("mutable default", "find_module", "torch.jit")):
        return "This fairseq is older than this Python or torch. The start-up hook mends that, so turn it on."
    if lacking in ("hydra", "omegaconf") and any(map(_installed, _FORKS)):
        return install_hint("hydra-core==1.3.2")
    if lacking and lacking != "fairseq":
        return install_hint(_DISTRIBUTIONS.get(lacking, lacking))
    if "is a folder with no package" in error:
        return "Take the folder above it off PYTHONPATH."
    if "_MISSING_TYPE" in error or "get_ref_type" in error or "is_primitive_type" in error:
        return f"It needs hydra 1.0 and omegaconf 2.0. {install_hint(HYDRA, OMEGACONF)}"
    return _REINSTALL_FAIRSEQ


def _problems(found: dict[str, dict[str, Any]], versions: dict[str, str]) -> list[tuple[str, str]]:
    failed = {name: outcome for name, outcome in found.items() if "error" in outcome}
    absent = {
        name
        for name in ("torch", "fairseq", "fairscale")
        if failed.get(name, {}).get("lacks") == name or (name not in found and versions[name] == "not installed")
    }
    hooked = versions["start-up hook"] == "on"
    problems = [] if hooked else [_hook_problem()]
    if "torch" in absent:
        problems.append(("torch is not installed.", install_hint(*EXTRAS["torch"])))
    elif "torch" in failed:
        problems.append((f"torch can't be imported: {failed['torch']['error']}", "Install torch again."))
    if "fairseq" in absent:
        problems.append(("fairseq is not installed.", install_hint(*EXTRAS["train"])))
    elif "fairseq" in failed:
        cause = f"fairseq can't be imported: {failed['fairseq']['error']}"
        problems.append((cause, _fairseq_fix(failed["fairseq"], hooked)))
    if "fairscale" in absent or "fairscale" in failed:
        state = "is not installed" if "fairscale" in absent else f"can't be imported ({failed['fairscale']['error']})"
        problems.append((f"fairscale {state}, and --ddp-backend fully_sharded needs it.", install_hint(FAIRSCALE)))
    if "compiled" in failed:
        cause = f"fairseq's compiled parts, which make its batches, don't load: {failed['compiled']['error']}"
        problems.append((cause, _REINSTALL_FAIRSEQ))
    if "patches" in failed:
        cause = failed["patches"]["error"].replace("UpgradeError: ", "").replace(OTHER_VERSION, "").strip()
        problems.append((f"The plugin does not fit this fairseq: {cause}", OTHER_VERSION))
    return problems


def diagnose() -> Diagnosis:
    found = _probe()
    versions = _versions(found)
    result = Diagnosis(versions, found.get("patches", {}).get("value", {}), _problems(found, versions))
    imported = {name: outcome["value"] for name, outcome in found.items() if isinstance(outcome.get("value"), str)}
    result.notes += [f"This package has not been tested with {each}." for each in untested(imported)]
    if versions.get("GPUs") == "0":
        result.notes.append("torch sees no GPU. To train on CPUs, pass --cpu --distributed-backend gloo.")
    return result


def add_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace, job: Job) -> int:
    found = diagnose()
    blocks = [table(list(found.versions.items()))]
    if found.patches:
        applied = [name for name, reason in found.patches.items() if reason is None]
        blocks.append(textwrap.fill(f"Patches that apply: {'; '.join(applied)}.", 100, subsequent_indent="  "))
    blocks += [f"Patch skipped: {name} ({printable(reason)})" for name, reason in found.patches.items() if reason]
    blocks += [f"note: {printable(note)}" for note in found.notes]
    blocks += [f"PROBLEM: {printable(cause)}\n  fix: {printable(fix)}" for cause, fix in found.problems]
    blocks.append("The offline tool works all the same." if found.problems else "Nothing here would stop training.")
    say("\n\n".join(blocks))
    return FOUND if found.problems else 0
