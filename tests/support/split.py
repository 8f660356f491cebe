"""The models that upstream code saved in parts, and their whole weights and moments."""

import shutil

import torch

from support import legacy, training

SPLIT = legacy.DATA / "split"
# Each set by the name that its files share.
SETS = {
    "megatron_2020": "megatron_2020/model.pt",
    "megatron_2021": "megatron_2021/model.pt",
    "pipeline": "pipeline/model.pt",
    "opt/shards": "opt/shards/checkpoint_last.pt",
    "opt/flat_parts": "opt/flat_parts/reshard.pt",
    "opt/parts": "opt/parts/reshard.pt",
    "opt/one_part": "opt/one_part/reshard.pt",
    "moe_lm": "moe_lm/model.pt",
    "nllb_moe": "nllb_moe/model.pt",
}
DENSE = list(SETS)[:-2]
MOMENTS = ("exp_avg", "exp_avg_sq")


def path(name):
    return SPLIT / SETS[name]


def reference(name):
    return torch.load(SPLIT / name.partition("/")[0] / "reference.pt", weights_only=True)


def copied(name, to):
    shutil.copytree(SPLIT / name, to, ignore=shutil.ignore_patterns("reference.pt"))
    return to / path(name).name


def assert_equal(found, expected):
    found, expected = training.learned(found), training.learned(expected)
    assert found.keys() == expected.keys()
    assert [name for name in found if not torch.equal(found[name].double(), expected[name].double())] == []


def assert_whole(content, expected):
    """A merged file has the whole model's weights, and its moments at their positions."""
    weights = dict(expected["weights"])
    weights.setdefault("decoder.output_projection.weight", weights["decoder.embed_tokens.weight"])
    assert_equal(content["model"], weights)
    if "last_optimizer_state" in content:
        state = content["last_optimizer_state"]["state"]
        order = [name for name in content["model"] if name in expected["exp_avg"]]
        for key in MOMENTS:
            assert len(state) == len(expected[key])
            assert_equal({name: state[index][key] for index, name in enumerate(order)}, expected[key])


def assert_same_file(ours, theirs):
    """Tensor for tensor, under the same names and positions."""
    ours, theirs = training.read(ours), training.read(theirs)
    assert list(training.learned(ours["model"])) == list(training.learned(theirs["model"]))
    assert_equal(ours["model"], theirs["model"])
    assert all(ours["model"][name].dtype == tensor.dtype for name, tensor in training.learned(theirs["model"]).items())
    assert ours.get("shard_metadata") == theirs.get("shard_metadata")
    assert ours["optimizer_history"] == theirs["optimizer_history"]
    states = [content.get("last_optimizer_state") for content in (ours, theirs)]
    if any(states):
        torch.testing.assert_close(
            states[0]["state"], {k: dict(v) for k, v in states[1]["state"].items()}, rtol=0, atol=0
        )
        assert {**states[0], "state": None} == {**states[1], "state": None}
    return ours, theirs


def groups(content):
    """The stored settings by group."""
    stored = {"args": content["args"]} if content.get("args") else content["cfg"]
    return {name: group if isinstance(group, dict) else vars(group) for name, group in stored.items() if group}


def set_everywhere(content, **values):
    for group in groups(content).values():
        group.update({key: value for key, value in values.items() if key in group})
