"""Stock fairseq's own account of its settings: which exist, what they default to, and which change an output."""

import argparse
import copy
import dataclasses
import enum

import torch
from fairseq import models, options, registry, tasks
from fairseq.dataclass import configs
from fairseq.dataclass.utils import _set_legacy_defaults, convert_namespace_to_omegaconf
from omegaconf import OmegaConf

from support import made_up


def _fields(dataclass, prefix=""):
    """Flat names, as the flags have them."""
    names = set()
    for field in dataclasses.fields(dataclass) if dataclass else ():
        nested = field.name in ("encoder", "decoder", "quant_noise") and dataclasses.is_dataclass(field.type)
        names |= _fields(field.type, f"{field.name}_") if nested else {prefix + field.name}
    return names - {"_name", f"{prefix}_name"}


def _actions(cls):
    parser = argparse.ArgumentParser(conflict_handler="resolve", add_help=False)
    if hasattr(cls, "add_args"):
        cls.add_args(parser)
    return {action.dest: action for action in parser._actions}


def assumed_by(arch):
    """The settings with which fairseq builds a model whose file stores only its architecture."""
    if dataclass := models.MODEL_DATACLASS_REGISTRY.get(arch):
        values = OmegaConf.to_container(OmegaConf.structured(dataclass), enum_to_str=True)
        return {key: value for key, value in values.items() if key != "_name" and "${" not in str(value)}
    args = argparse.Namespace()
    _set_legacy_defaults(args, models.ARCH_MODEL_REGISTRY[arch])
    models.ARCH_CONFIG_REGISTRY[arch](args)
    return {key: value.value if isinstance(value, enum.Enum) else value for key, value in vars(args).items()}


def fields_of(arch):
    own = _fields(models.MODEL_DATACLASS_REGISTRY.get(arch))
    return own | set(_actions(models.ARCH_MODEL_REGISTRY[arch])) | set(assumed_by(arch))


def architectures():
    return {arch: assumed_by(arch) for arch in models.ARCH_CONFIG_REGISTRY}


def every_field():
    names = {action.dest for action in options.get_training_parser()._actions} - {"help"}
    for group in dataclasses.fields(configs.FairseqConfig):
        names |= _fields(group.type if dataclasses.is_dataclass(group.type) else None)
    tables = [(each["registry"], each["dataclass_registry"]) for each in registry.REGISTRIES.values()]
    for classes, dataclasses_by_name in [*tables, (tasks.TASK_REGISTRY, tasks.TASK_DATACLASS_REGISTRY)]:
        for name, cls in classes.items():
            names |= set(_actions(cls)) | _fields(dataclasses_by_name.get(name))
    return names.union(*map(fields_of, models.ARCH_CONFIG_REGISTRY))


def _outputs(model):
    generator = torch.Generator().manual_seed(0)
    tokens, audio = torch.randint(4, 24, (2, 7), generator=generator), torch.randn(2, 420, generator=generator)
    tokens[1, -2:] = 1
    if hasattr(model, "feature_extractor"):
        features = model(audio, mask=False, features_only=True)["x"]
        if hasattr(model, "compute_nce"):
            frames, clusters = model.final_proj(features[0]), model.label_embs_concat[:, None]
            return features, model.compute_nce(frames, frames.flip(0), clusters.expand(-1, len(frames), -1))
        return features, model(audio, mask=False)["x"][0]  # the other rows score negatives, which are drawn at random
    if hasattr(model, "classification_heads"):
        return model(tokens)[0], model(tokens, classification_head_name="head")[0]
    scores = model(tokens, torch.tensor([7, 5]), tokens.flip(0)) if hasattr(model, "encoder") else model(tokens)
    return (model.get_normalized_probs(scores, True),)


def _run(task, settings, weights):
    """Build a model, give it the `weights` that fit it, and evaluate it."""
    torch.manual_seed(0)
    model = task.build_model(copy.deepcopy(settings))
    if hasattr(model, "classification_heads"):
        model.register_classification_head("head", 3)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name in weights and weights[name].shape == tensor.shape:
                tensor.copy_(weights[name])
            elif tensor.is_floating_point() and not name.endswith(("version", "running_var")):
                tensor.add_(0.2 * torch.randn_like(tensor))
        return model.state_dict(), _outputs(model.eval())


def _other_values(value, action):
    if action is not None and action.choices:
        return [str(choice) for choice in action.choices if str(choice) != str(value)]
    if isinstance(value, bool) or (action is not None and action.nargs == 0):
        return [not value]
    kind = getattr(action, "type", None) if value is None else type(value)
    if kind is float or getattr(action, "type", None) is float:
        return [(value or 0) + 0.25]
    return [2 * value if value and value > 0 else 2] if kind is int else []


def _save(path, groups, settings, weights, task):
    stored = OmegaConf.to_container(settings, enum_to_str=True) if OmegaConf.is_config(settings) else settings
    history = {"criterion_name": "Criterion", "optimizer_name": "Adam", "lr_scheduler_state": {}, "num_updates": 1}
    content = {"args": None, "cfg": {**groups, "model": stored}, "model": weights, "optimizer_history": [history]}
    torch.save({**content, "extra_state": {"train_iterator": {"epoch": 1}}, "task_state": task.state_dict()}, path)
    return path


def swept(folder, arch, commands, values):
    """Change each field of each command's model in turn. `values` has those that a field's type doesn't suggest.

    Return the trials that ran, as (field, value, whether the output changed, the files before and after), and the
    fields of which none did, with the error.
    """
    for name in ("dict.txt", "dict.de.txt", "dict.en.txt", "dict.km.txt"):
        made_up.write_dictionary(folder / name, [f"w{number}" for number in range(28)])
    (folder / "embeddings.txt").write_text("1 16\nw0" + " 0.5" * 16)
    trials, actions, errors = [], _actions(models.ARCH_MODEL_REGISTRY[arch]), dict.fromkeys(fields_of(arch), "no value")
    for number, command in enumerate(commands):
        words = [str(folder), "--arch", arch, *command.format(folder).split()]
        cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), words))
        groups, task = OmegaConf.to_container(cfg, resolve=True, enum_to_str=True), tasks.setup_task(cfg.task)
        first = OmegaConf.create(groups["model"]) if isinstance(groups["model"], dict) else groups["model"]
        weights, expected = _run(task, first, {})
        before = _save(folder / f"first{number}.pt", groups, first, weights, task)
        for field in sorted(errors):
            for value in values.get(field) or _other_values(getattr(first, field, None), actions.get(field)):
                settings = copy.deepcopy(first)
                setattr(settings, field, value.format(folder) if field.endswith("_path") else value)
                try:
                    new, found = _run(task, settings, weights)
                except Exception as error:
                    errors[field] = repr(error)
                    continue
                same = all(a.shape == b.shape and torch.allclose(a, b, atol=1e-4) for a, b in zip(found, expected))
                after = _save(folder / f"trial{len(trials)}.pt", groups, settings, new, task)
                trials.append((field, value, not same, before, after))
    return trials, {field: error for field, error in errors.items() if field not in {trial[0] for trial in trials}}
