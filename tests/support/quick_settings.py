"""The configurations that fairseq would build, sooner. With hydra 1.0 and omegaconf 2.0 one takes a second."""

import contextlib
import copy
import functools
from pathlib import Path

from fairseq.dataclass import utils
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental import compose, initialize_config_dir
from omegaconf import DictConfig, ListConfig, ValueNode

_PARSER = OverridesParser.create()
with initialize_config_dir(str(Path(utils.__file__).parents[1] / "config")):
    _LOADER = GlobalHydra.instance().config_loader()
    # fairseq sets or deletes these two. hydra removes them by index, so the later one goes first.
    _BARE = compose("config", ["~lr_scheduler", "~criterion"], strict=False)
STOCK = {"compose": utils.compose, "initialize": utils.initialize}


def _twin(original):
    twin = object.__new__(type(original))
    twin.__dict__.update(original.__dict__)
    return twin


def _copy_node(node, memo):
    """It keeps its parent, as in omegaconf 2.1. 2.0 copies all that is above a node too, and then throws that away."""
    twin = _twin(node)
    state = twin.__dict__
    metadata = state["_metadata"] = _twin(state["_metadata"])
    metadata.flags, metadata.resolver_cache = metadata.flags.copy(), metadata.resolver_cache.copy()
    content = state.get("_content")
    if isinstance(content, dict):
        state["_content"] = {key: _copy_child(child, twin, memo) for key, child in content.items()}
    elif isinstance(content, list):
        state["_content"] = [_copy_child(child, twin, memo) for child in content]
    elif "_val" in state:
        state["_val"] = copy.deepcopy(state["_val"], memo)
    return twin


def _copy_child(child, parent, memo):
    if child is not None:
        child = _copy_node(child, memo)
        child.__dict__["_parent"] = parent
    return child


@functools.lru_cache(maxsize=None)
def _parsed(override):
    return _PARSER.parse_overrides([override])[0]


@functools.lru_cache(maxsize=None)
def _defaults(choices):
    if not choices:
        return _BARE
    group, name = choices[-1].split("=")
    return _LOADER._merge_config(_defaults(choices[:-1]), group, name, True, False, None)


def _compose(_, overrides, strict):
    """hydra's own two steps: merge the defaults of the chosen task, model and so on, then set the values."""
    choices = tuple(each for each in overrides if each.partition("=")[0] in ConfigStore.instance().repo)
    cfg = copy.deepcopy(_defaults(choices))
    values = [_parsed(each) for each in overrides if each not in choices]
    ConfigLoaderImpl._apply_overrides_to_config([each for each in values if not _is_default(each, cfg)], cfg)
    return cfg


def _is_default(override, cfg):
    group, _, key = override.key_or_group.partition(".")
    content = cfg.__dict__["_content"].get(group)
    content = None if content is None else content.__dict__.get("_content")
    node, value = content.get(key) if isinstance(content, dict) else None, override.value()
    return isinstance(node, ValueNode) and type(node._val) is type(value) and node._val == value


def _get(cfg, key, default_value, get=DictConfig._get_impl):
    """A plain value is itself. omegaconf searches it four times for something to interpolate."""
    content = cfg.__dict__["_content"]
    node = content.get(key) if type(content) is dict and type(key) is str else None
    if isinstance(node, ValueNode) and type(node._val) in (bool, int, float):
        return node._val
    return get(cfg, key, default_value)


def apply():
    for kind in (DictConfig, ListConfig, *ValueNode.__subclasses__()):
        kind.__deepcopy__ = _copy_node
    DictConfig._get_impl = _get
    utils.compose, utils.initialize = _compose, lambda config_path: contextlib.nullcontext()
