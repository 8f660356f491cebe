"""What a user can say about a load. The plugin, the command line and `load_into` all take these."""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .errors import UpgradeError

# These describe the pretrained file. A requeued job passes them again, and they must do nothing.
FOR_PRETRAINED = ("from_dict", "from_langs", "skip", "rename")
_NEW_ROWS = ("mean", "random", "pieces")


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _option(flag: str, metavar: str, text: str, default: Any = None, **details: Any) -> Any:
    argument = {"help": text, **details, **({"metavar": metavar} if metavar else {})}
    return field(default=default, metadata={"flag": flag, "argument": argument})


def _repeatable(flag: str, metavar: str, text: str) -> Any:
    return _option(flag, f"{metavar}[,...]", text, (), action="append")


@dataclass(frozen=True)
class Options:
    from_dict: tuple[str, ...] = _option(
        "from-dict", "FILE[,FILE]", "the dictionary that the checkpoint was trained with (source, target)", ()
    )
    from_langs: str | None = _option(
        "from-langs", "LIST", "its languages in row order: comma-separated, a file, or a family's name"
    )
    new_rows: str | None = _option(
        "new-rows", "|".join(_NEW_ROWS), "how a new symbol starts (default: mean)", choices=_NEW_ROWS
    )
    copy_rows: tuple[str, ...] = _repeatable(
        "copy-rows", "NEW=OLD", "start a new symbol from an old one; @FILE reads the pairs"
    )
    allow_new: tuple[str, ...] = _repeatable(
        "allow-new", "GLOB", "parameters that the file may lack; they keep their initialisation"
    )
    allow_unused: tuple[str, ...] = _repeatable("allow-unused", "GLOB", "tensors in the file that the model may lack")
    skip: tuple[str, ...] = _repeatable("skip", "GLOB", "tensors in the file that are not loaded")
    rename: tuple[str, ...] = _repeatable("rename", "OLD=NEW", "change a prefix of the file's names")
    resize_positions: bool = _option(
        "resize-positions", "", "cut or extend learned positions to the model's", False, action="store_true"
    )
    report: str | None = _option("report", "FILE", "also write the report as JSON")
    # How the user spells an option, for messages: `--upgrade-` in fairseq, `--` offline, nothing in Python.
    prefix: str = "--upgrade-"

    @classmethod
    def of(cls, values: Mapping[str, Any], prefix: str = "--upgrade-") -> Options:
        """From comma-separated text, lists, mappings or paths."""
        given: dict[str, Any] = {}
        for name, value in values.items():
            if name not in _KNOWN:
                raise UpgradeError(f"there is no option {name}. The options are {', '.join(_KNOWN)}.")
            if value is None:
                continue
            if isinstance(value, Mapping):
                value = [f"{new}={old}" for new, old in value.items()]
            if _KNOWN[name].default is False:
                value = _switch(name, value)
            elif not isinstance(value, (str, os.PathLike, Iterable)):
                raise UpgradeError(f"the option {name} takes text or a list, and got {value!r}.")
            else:
                value = os.fspath(value) if isinstance(value, (str, os.PathLike)) else ",".join(map(str, value))
            if _KNOWN[name].default == ():
                value = tuple(item.strip() for item in value.split(",") if item.strip())
            given[name] = value
        options = cls(**given, prefix=prefix)
        if options.new_rows not in (None, *_NEW_ROWS):
            raise UpgradeError(f"{options.flag('new_rows')} is {options.new_rows}. Use one of {', '.join(_NEW_ROWS)}.")
        check_dictionary_count(options.flag("from_dict"), options.from_dict)
        return options

    def flag(self, name: str) -> str:
        return self.prefix + _KNOWN[name].metadata["flag"] if self.prefix else name

    def pairs(self, name: str, items: tuple[str, ...] | None = None) -> list[tuple[str, str]]:
        result = []
        for item in getattr(self, name) if items is None else items:
            left, equals, right = item.partition("=")
            if not equals:
                raise UpgradeError(f"{self.flag(name)} takes pairs joined by '=', and got {item}.")
            result.append((left.strip(), right.strip()))
        return result

    def allows_unused(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, glob) for glob in self.allow_unused)

    def for_own_save(self) -> Options:
        return dataclasses.replace(self, **{name: getattr(Options, name) for name in FOR_PRETRAINED})


def _switch(name: str, value: Any) -> bool:
    if (text := str(value).strip().lower()) not in ("true", "false", "1", "0"):
        raise UpgradeError(f"the option {name} is True or False, and got {value!r}.")
    return text in ("true", "1")


def check_dictionary_count(flag: str, paths: Collection[str]) -> None:
    """A model with a dictionary for each language may be given one for each, under fairseq's names for them."""
    if len(paths) > 2 and not all(fnmatch.fnmatchcase(os.path.basename(path), "dict.*.txt") for path in paths):
        raise UpgradeError(f"{flag} takes one dictionary, or the source's and the target's.")


_KNOWN = {option.name: option for option in dataclasses.fields(Options) if option.metadata}


def add_arguments(parser: argparse.ArgumentParser, prefix: str, only: Collection[str] | None = None) -> None:
    """Values arrive as `upgrade_NAME`, and only when given."""
    group = parser.add_argument_group("checkpoint upgrade")
    for name, option in _KNOWN.items():
        flag = prefix + option.metadata["flag"]
        if (only is None or name in only) and flag not in parser._option_string_actions:
            group.add_argument(flag, dest=f"upgrade_{name}", default=argparse.SUPPRESS, **option.metadata["argument"])


def given_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Our options among parsed arguments or overrides."""
    return {name: arguments[f"upgrade_{name}"] for name in _KNOWN if arguments.get(f"upgrade_{name}") is not None}
