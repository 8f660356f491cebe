"""The configurations that fairseq would build, sooner. With hydra 1.0 and omegaconf 2.0 one takes a second."""

import contextlib
import copy
import functools
from pathlib import Path

from fairseq.dataclass import utils
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental import compose, initialize_config_dir
from omegaconf import DictConfig, ListConfig, ValueNode

_PARSER = OverridesParser.create()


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
def _defaults(name, choices, strict):
    with initialize_config_dir(str(Path(utils.__file__).parents[1] / "config")):
        return compose(name, list(choices), strict)


def _compose(name, overrides, strict):
    """hydra's two steps. The first, which merges the defaults of the chosen task, model and so on, is remembered."""
    choices = tuple(override for override in overrides if "." not in override.partition("=")[0])
    cfg = copy.deepcopy(_defaults(name, choices, strict))
    ConfigLoaderImpl._apply_overrides_to_config([_parsed(each) for each in overrides if each not in choices], cfg)
    return cfg


def apply():
    for kind in (DictConfig, ListConfig, *ValueNode.__subclasses__()):
        kind.__deepcopy__ = _copy_node
    utils.compose, utils.initialize = _compose, lambda config_path: contextlib.nullcontext()
