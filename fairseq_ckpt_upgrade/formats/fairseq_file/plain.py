"""A file's content as what `torch.load` builds with `weights_only=True`, and stock fairseq still reads."""

from __future__ import annotations

import ast
from argparse import Namespace
from collections import OrderedDict
from typing import Any

from ...catalog.fields import fields_of
from ...checkpoint.objects import RESTORED, Constructed, StoredDictionary, map_values
from ...checkpoint.settings import read_settings
from ...errors import UpgradeError

_GROUPS = {"model": "arch", "task": "task"}
# The settings of other groups that a model's and a task's refer to.
_REFERRED_TO: dict[str, dict[str, Any]] = {
    "common": {"seed": 1, "tpu": False, "fp16": False},
    "distributed_training": {"ddp_backend": "no_c10d"},
}
_TUPLES_AS_TEXT = ("latent_temp",)
_CONTAINERS = ("collections.Counter", "collections.deque", "builtins.frozenset")


def _as_groups(args: Namespace) -> dict[str, Any]:
    """As hydra stores them. fairseq tells a Namespace inside another only by its type."""
    settings = read_settings({"args": args})
    groups = {name: {k: settings.get(k, usual) for k, usual in held.items()} for name, held in _REFERRED_TO.items()}
    for group, key in _GROUPS.items():
        if (fields := fields_of(group, str(settings.get(key)))) is None:
            raise UpgradeError(
                f"its settings hold a pretrained model's, and we can't write those of the {group} {settings.get(key)} "
                "as plain data. Leave out --plain, or use export --to safetensors."
            )
        held = {field: settings[field] for field in fields if settings.get(field) is not None}
        for field in (field for field in _TUPLES_AS_TEXT if isinstance(held.get(field), str)):
            held[field] = list(ast.literal_eval(held[field]))
        groups[group] = {"_name": settings[key], **_with_nested_groups(held)}
    return groups


def _with_nested_groups(group: Any) -> Any:
    if not isinstance(fields := vars(group) if isinstance(group, Namespace) else group, dict):
        return group
    return {key: _as_groups(value) if isinstance(value, Namespace) else value for key, value in fields.items()}


def _command_line(cfg: dict[str, Any], whole: Namespace) -> Namespace:
    """`whole` is a group that has all of its flags. The model's and the task's have today's values."""
    own = {key for group in _GROUPS if isinstance(cfg.get(group), dict) for key in cfg[group]}
    flags, settings = {*vars(whole), *_GROUPS.values()}, read_settings({"cfg": cfg})
    return Namespace(**{k: v for k, v in settings.items() if k in flags or (k in own and not isinstance(v, dict))})


def _plain_settings(content: dict[str, Any]) -> dict[str, Any]:
    """fairseq overrides the settings in a group of `cfg` only if it is a real Namespace, so those become `args`."""
    args, cfg = content.get("args"), content.get("cfg")
    if args is None and isinstance(cfg, dict):
        whole = next((cfg[group] for group in _GROUPS if isinstance(cfg.get(group), Namespace)), None)
        if whole is None:
            return {"cfg": {name: _with_nested_groups(group) for name, group in cfg.items()}}
        args = _command_line(cfg, whole)
    if not isinstance(args, Namespace):
        return {}
    if any(isinstance(value, Namespace) for value in vars(args).values()):
        return {"args": None, "cfg": _as_groups(args)}
    return {"args": args, **({"cfg": None} if "cfg" in content else {})}


def _plain_object(value: Constructed) -> Any:
    """A list, a mapping or text."""
    if value.path.startswith("torch."):
        return value.path if value.arguments is None else ":".join(map(str, value.arguments))
    if value.path in RESTORED:
        raise UpgradeError("its task's state holds a tokenizer, which is no plain data. Leave out --plain.")
    if value.path in _CONTAINERS:
        return _plain((value.arguments or ((),))[0])
    arguments = value.arguments and tuple(a.build() if isinstance(a, Constructed) else a for a in value.arguments)
    built = Constructed(value.path, arguments).build()
    listed = built.tolist() if hasattr(built, "tolist") else list(built) if isinstance(built, bytearray) else built
    return map_values(listed, lambda item: item if isinstance(item, (list, int, float, str)) else str(item))


def _plain(value: Any) -> Any:
    """From the outside in, since an array's parts are no data by themselves."""
    if isinstance(value, Namespace):  # of all that torch builds safely, only this can have attributes
        both = OrderedDict(_plain(vars(value)))
        vars(both).update(both)
        return both
    if isinstance(value, dict):
        copy = type(value)((_plain_key(key), _plain(item)) for key, item in value.items())
        if hasattr(value, "_metadata"):
            vars(copy).update(vars(value))
        return copy
    if isinstance(value, StoredDictionary):
        return value.symbols
    if isinstance(value, Constructed):
        return _plain_object(value)
    if isinstance(value, bytes):
        return list(value)
    if isinstance(value, set):
        return _plain(sorted(value, key=repr))
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _plain_key(key: Any) -> Any:
    return str(_plain(key)) if isinstance(key, Constructed) else _plain(key)


def as_plain(content: dict[str, Any]) -> Any:
    return _plain({**content, **_plain_settings(content)})
