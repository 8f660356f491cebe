"""What the release 01dbfea offered is still there. Run as a script beside a release, this prints its interface."""

import argparse
import contextlib
import importlib.metadata
import inspect
import io
import json
import sys
import tempfile
from pathlib import Path

import fairseq_ckpt_upgrade as package
from fairseq_ckpt_upgrade.cli import main
from fairseq_ckpt_upgrade.cli.arguments import build_parser
from fairseq_ckpt_upgrade.options import add_arguments
from fairseq_ckpt_upgrade.report import Report

DATA = Path(__file__).parent / "data"
MBART, STORED = DATA / "mbart_like" / "model.pt", DATA / "stored_v1"


def _call(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        try:
            return main([str(word) for word in words]), out.getvalue()
        except SystemExit as stop:
            return stop.code, ""


def _keys(value, path):
    """With the type of each value. The names of rules, symbols and settings are data."""
    if isinstance(value, dict) and not path.endswith(("rules", "added", "repairs", "dtypes")):
        return [line for key, item in value.items() for line in _keys(item, f"{path}.{key}")]
    inside = [line for item in value for line in _keys(item, f"{path}[]")] if isinstance(value, list) else []
    return [f"{path}: {type(value).__name__}", *inside]


def _members(name, member):
    yield name
    if inspect.isfunction(member):
        for index, each in enumerate(inspect.signature(member).parameters.values()):
            place = index if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name
            yield f"{name}({place}: {each.name}{'' if each.default is each.empty else f'={each.default}'})"


def _flags(name, parser):
    for action in parser._actions:
        for flag in action.option_strings or [action.metavar]:
            yield f"{name} {flag} takes {action.nargs}"
            yield from [f"{name} {flag} is optional"] * (not action.required)
            yield from (f"{name} {flag} {choice}" for choice in action.choices or ())


def interface(folder):
    """One line for each thing that a program may rely on."""
    lines = [line for name in package.__all__ for line in _members(name, getattr(package, name))]
    classes = {"view": type(package.open_checkpoint(MBART)), "report": Report, "error": package.UpgradeError}
    for label, kind in classes.items():
        for name in [*dir(kind), *getattr(kind, "__dataclass_fields__", ())]:
            lines += [] if name.startswith("_") else _members(f"{label}.{name}", getattr(kind, name, None))
    lines += [f"error.{name}" for name in vars(package.UpgradeError("x")) if not name.startswith("_")]
    parser, plugin = build_parser(), argparse.ArgumentParser()
    add_arguments(plugin, "--upgrade-")
    for name, each in {"tool": parser, "plugin": plugin, **parser._subparsers._group_actions[0].choices}.items():
        lines += _flags(name, each)
    _call("upgrade", MBART, "-o", folder / "x.pt", "--to-langs", "en_XX,xx_XX", "--report", folder / "report.json")
    report = json.loads((folder / "report.json").read_text())
    lines += [*_keys(report, "report"), *(f"rule {name}" for name in report["rules"])]
    for path in (MBART, *sorted(each for each in STORED.iterdir() if each.suffix != ".txt")):
        found = json.loads(_call("inspect", path, "--json")[1])
        lines += [*_keys(found, "inspect"), f"form of {path.name}: {found['form']}"]
    statuses = {
        "done": ["verify", MBART],
        "same": ["diff", MBART, MBART],
        "different": ["diff", MBART, folder / "x.pt"],
        "refused": ["verify", folder / "absent.pt"],
        "exists": ["upgrade", MBART, "-o", folder / "x.pt"],
        "misspelt": ["verify", MBART, "--nonsense"],
    }
    return {*lines, *(f"status when {case}: {_call(*words)[0]}" for case, words in statuses.items())}


def test_all_that_was_released_is_still_there(tmp_path):
    released = set((DATA / "released_01dbfea.txt").read_text().splitlines())
    assert len(released) > 400
    assert sorted(released - interface(tmp_path)) == []


def test_the_installed_names_are_the_released_ones():
    installed = importlib.metadata.distribution("fairseq_ckpt_upgrade")
    assert {(each.name, each.value) for each in installed.entry_points} == {
        ("fairseq-ckpt-upgrade", "fairseq_ckpt_upgrade.cli:main")
    }
    assert {"train", "dcp", "safetensors", "transformers", "test"} <= set(installed.metadata.get_all("Provides-Extra"))
    assert "_fairseq_ckpt_upgrade_startup" in sys.modules


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print(*sorted(interface(Path(name))), sep="\n")
