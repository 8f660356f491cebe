"""What a user can say about a load, and how they spell it at the door that they came through."""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .errors import UpgradeError

# These describe the pretrained file. A requeued job passes them again, and they must do nothing.
FOR_PRETRAINED = ("from_dict", "from_langs", "skip", "rename", "set")
_NEW_ROWS = ("mean", "random", "pieces")


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


class Door(NamedTuple):
    """A way into the product. Each template shows how its user writes one thing."""

    # An option's name, and that name with a value.
    option: str
    with_value: str = "{0} {1}"
    # Changed settings: all of them as one `{mapping}` or as `{keywords}`. Without a template, each is a `set` option.
    settings: str = ""
    in_python: bool = False


TOOL, TRAINING_COMMAND = Door("--{flag}"), Door("--upgrade-{flag}")
DECODING_COMMAND = Door("--upgrade-{flag}", settings="--model-overrides {mapping}")
HYDRA_COMMAND = Door("+upgrade.{name}", "{0}={1}")
FROM_PRETRAINED = Door("upgrade_{name}", "{0}={1}", "{keywords}", in_python=True)
LOADER = Door("upgrade_{name}", 'arg_overrides={{"{0}": {1}}}', "arg_overrides={mapping}", in_python=True)
PYTHON = Door("{name}", "{0}={1}", "set={mapping}", in_python=True)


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
    set: tuple[str, ...] = _option("set", "KEY=VALUE", "change a stored setting; None removes it", (), action="append")
    report: str | None = _option("report", "FILE", "also write the report as JSON")
    door: Door = TRAINING_COMMAND
    # The file that the checkpoint was finetuned from.
    pretrained: str | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any], door: Door, pretrained: str | None = None) -> Options:
        """Return options that were given as comma-separated text, lists, mappings or paths."""
        given: dict[str, Any] = {}
        for name, value in values.items():
            if name not in _KNOWN:
                raise UpgradeError(f"there is no option {name}. The options are {', '.join(_KNOWN)}.")
            if value is None:
                continue
            if isinstance(value, Mapping):
                value = [f"{new}={old}" for new, old in value.items()]
            if _KNOWN[name].default is False:
                given[name] = _switch(name, value)
            elif not isinstance(value, (str, os.PathLike, Iterable)):
                raise UpgradeError(f"the option {name} takes text or a list, and got {value!r}.")
            elif name == "set":  # a value may have commas
                given[name] = (os.fspath(value),) if isinstance(value, (str, os.PathLike)) else tuple(map(str, value))
            else:
                text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else ",".join(map(str, value))
                listed = tuple(item.strip() for item in text.split(",") if item.strip())
                given[name] = listed if _KNOWN[name].default == () else text
        options = cls(**given, door=door, pretrained=pretrained)
        if options.new_rows not in (None, *_NEW_ROWS):
            raise UpgradeError(f"{options.flag('new_rows')} is {options.new_rows}. Use one of {', '.join(_NEW_ROWS)}.")
        check_dictionary_count(options.flag("from_dict"), options.from_dict)
        return options

    def flag(self, name: str) -> str:
        return self.door.option.format(name=name, flag=_KNOWN[name].metadata["flag"])

    def spelled(self, name: str, value: str) -> str:
        """Return an option with its value, as this user would type it. The value may be a stranger's text."""
        if self.door is HYDRA_COMMAND and not re.fullmatch(r"[\w/.*-]+", value):
            value = repr(value)
        text = self.door.with_value.format(self.flag(name), repr(value) if self.door.in_python else shlex.quote(value))
        return text.replace(" ", "=", 1) if value.startswith("-") and text.startswith("-") else text

    def setting(self, changes: Mapping[str, Any], options: Mapping[str, str] | None = None) -> str:
        """Return what this user would type to change those stored settings, and to give those options with them."""
        if options and not (changes and self.door in (LOADER, FROM_PRETRAINED)):
            words = [self.setting(changes)] if changes else []
            words += [self.spelled(name, value) for name, value in options.items()]
            return (", " if self.door.in_python else " ").join(words)
        changes = {**changes, **{f"upgrade_{name}": value for name, value in (options or {}).items()}}
        pairs = [f"{key}={value}" for key, value in changes.items()]
        if self.door is HYDRA_COMMAND:
            return shlex.quote(f"{self.flag('set')}={pairs}")
        if not self.door.settings:
            return " ".join(self.spelled("set", pair) for pair in pairs)
        named = {"data_name_or_path" if key == "data" else key: value for key, value in changes.items()}
        keywords = [f"{k}={v!r}" if k.isidentifier() else f"**{ {k: v} }" for k, v in named.items()]
        mapping = repr(dict(changes))
        if not self.door.in_python:  # double quotes read best inside a shell's single ones
            mapping = shlex.quote(mapping if '"' in mapping or "\\" in mapping else mapping.replace("'", '"'))
        return self.door.settings.format(mapping=mapping, keywords=", ".join(keywords))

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


def add_options(parser: argparse.ArgumentParser, prefix: str, only: Collection[str] | None = None) -> None:
    """Values arrive as `upgrade_NAME`, and only when given."""
    group = parser.add_argument_group("checkpoint upgrade")
    for name, option in _KNOWN.items():
        flag = prefix + option.metadata["flag"]
        if (only is None or name in only) and flag not in parser._option_string_actions:
            group.add_argument(flag, dest=f"upgrade_{name}", default=argparse.SUPPRESS, **option.metadata["argument"])


def given_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Our options among parsed arguments or overrides."""
    return {name: arguments[f"upgrade_{name}"] for name in _KNOWN if arguments.get(f"upgrade_{name}") is not None}
