"""Start-up hook: what must happen before fairseq reads `--user-dir`.

setup.py installs a copy of this file as a top-level module, which a .pth file imports. It does nothing until
fairseq, or a package that it needs, is imported. FAIRSEQ_CKPT_UPGRADE_STARTUP=0 turns it off. It imports the package
only for a user who asks for the plugin: by `--user-dir`, or by FAIRSEQ_CKPT_UPGRADE=1.
"""

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every start of Python
if TYPE_CHECKING:
    from typing import Any

_PACKAGE = "fairseq_ckpt_upgrade"


def _in_a_user_dir() -> bool:
    """True while fairseq or our tool imports a `--user-dir`, which may be written for Python 3.8."""
    import traceback

    importers = ("import_user_module", "import_user_dir")
    return any(frame.f_code.co_name in importers for frame, _ in traceback.walk_stack(sys._getframe()))


def _restore_collections() -> None:
    """Python 3.10 removed `collections.Mapping` and its like. Only a `--user-dir` sees them again."""
    import collections.abc

    def find(name: str) -> "Any":
        if name in collections.abc.__all__ and _in_a_user_dir():
            return getattr(collections.abc, name)
        raise AttributeError(f"module 'collections' has no attribute {name!r}")

    vars(collections).setdefault("__getattr__", find)


def _allow_dataclass_defaults() -> None:
    """Python 3.11 refuses an unhashable default, and fairseq and hydra use dataclass instances as defaults."""
    import dataclasses

    original = dataclasses._get_field  # type: ignore[attr-defined]
    if sys.version_info < (3, 11) or hasattr(original, _PACKAGE):
        return

    def get_field(cls: type, name: str, *arguments: "Any", **keywords: "Any") -> "Any":
        default = getattr(cls, name, None)
        kind = type(default.default if isinstance(default, dataclasses.Field) else default)
        theirs = any(base.__module__.partition(".")[0] in ("fairseq", "hydra") for base in cls.__mro__)
        if not (dataclasses.is_dataclass(kind) and kind.__hash__ is None and (theirs or _in_a_user_dir())):
            return original(cls, name, *arguments, **keywords)
        kind.__hash__ = object.__hash__
        try:
            return original(cls, name, *arguments, **keywords)
        finally:
            kind.__hash__ = None

    setattr(get_field, _PACKAGE, True)
    dataclasses._get_field = get_field  # type: ignore[attr-defined]


def _resolve_our_name(utils: "Any") -> None:
    """fairseq looks for a `--user-dir` in three folders, and never on sys.path."""
    original = utils.import_user_module

    def import_user_module(args: "Any") -> None:
        value = str(getattr(args, "user_dir", None))
        named = value == _PACKAGE or (os.path.basename(os.path.normpath(value)) == _PACKAGE and _PACKAGE in sys.modules)
        if named:
            __import__(_PACKAGE).install()
        else:
            original(args)

    utils.import_user_module = import_user_module


def _install_before_launching(initialize: "Any") -> None:
    """fairseq-hydra-train starts its workers before it reads `user_dir`. This is its first call."""
    original, done = initialize.add_defaults, False

    def add_defaults(cfg: "Any") -> None:
        nonlocal done
        if done or getattr(getattr(cfg, "common", None), "user_dir", None) != _PACKAGE:
            original(cfg)
            return
        done = True
        __import__(_PACKAGE).install()
        initialize.add_defaults(cfg)  # which is patched by now

    initialize.add_defaults = add_defaults


def _restore_find_module(plugins: "Any") -> None:
    """hydra 1.0 loads its own plugins with `find_module`, which Python 3.12 removed. Only it sees that again."""
    import pkgutil
    from types import SimpleNamespace

    def walk_packages(*arguments: "Any", **keywords: "Any") -> "Any":
        finder: Any
        for finder, name, is_package in pkgutil.walk_packages(*arguments, **keywords):
            spec = finder.find_spec(name)
            old = SimpleNamespace(find_spec=finder.find_spec, find_module=lambda _, spec=spec: spec.loader)
            yield old, name, is_package

    plugins.pkgutil = SimpleNamespace(**{**vars(pkgutil), "walk_packages": walk_packages})


def _run_unscripted(execute: "Any", module: "Any") -> None:
    """torch 2.16 has no `torch.jit.script`. These modules' functions compute the same without it."""
    from torch import jit

    if hasattr(jit, "script"):
        execute(module)
        return
    vars(jit)["script"] = lambda function: function
    try:
        execute(module)
    finally:
        del vars(jit)["script"]


def _then(change: "Any") -> "Any":
    return lambda execute, module: (execute(module), change(module))


# What runs each of these modules, given the function that would.
_IMPORTERS = {
    "fairseq": _then(lambda fairseq: __import__(_PACKAGE).install()),
    "fairseq.utils": _then(_resolve_our_name),
    "fairseq.dataclass.initialize": _then(_install_before_launching),
    "fairseq.models.model_utils": _run_unscripted,
    "fairscale.experimental.nn.sync_batchnorm": _run_unscripted,
}
if sys.version_info >= (3, 12):
    _IMPORTERS["hydra.core.plugins"] = _then(_restore_find_module)


class _Watcher:
    """A finder that finds nothing of its own."""

    fairseq_ckpt_upgrade = True

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name in ("fairseq", "hydra", "omegaconf"):  # pytest's own finder takes hydra before we see it
            _allow_dataclass_defaults()
            _restore_collections()
        if name not in _IMPORTERS or (name == "fairseq" and os.environ.get("FAIRSEQ_CKPT_UPGRADE") != "1"):
            return None
        # An editable install of fairseq has a finder of its own.
        others = (each for each in sys.meta_path if hasattr(each, "find_spec") and not hasattr(each, _PACKAGE))
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.origin is not None:  # a clone's top folder is an empty package of that name
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: _IMPORTERS[name](execute, module)
        return spec


def watch() -> None:
    if not any(hasattr(finder, _PACKAGE) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def at_start() -> None:
    if os.environ.get("FAIRSEQ_CKPT_UPGRADE_STARTUP") != "0":
        watch()
