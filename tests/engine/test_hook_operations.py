"""A hook gets tensors that hold no memory. Whatever it does with them must end as it does with torch's own."""

import copy
import io
import itertools
import pickle
import random

import numpy as np
import torch
from support import legacy, made_up, training
from support.commands import tool
from support.processes import run

from fairseq_ckpt_upgrade import load_into, register_upgrade_hook
from fairseq_ckpt_upgrade.engine.plan.deferred import run_hook
from fairseq_ckpt_upgrade.tensors.torch_bridge import from_torch, to_torch


def _through_numpy(state, a, b):
    state[a].numpy()[0] += 1


def _new_data(state, a, b):
    state[a].data = state[b] * 2


def _shared_data(state, a, b):
    state[a].data = state[b]


def _one_row(state, a, b):
    state[a][1] = state[b][2]


def _into_a_new_module(state, a, b):
    module = torch.nn.Linear(4, 4)
    module.weight.data = state[b]
    state[a] = module.weight.detach()


def _saved_and_loaded(state, a, b):
    torch.save(state[b], stream := io.BytesIO())
    state[a] = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def _loaded_by_a_module(state, a, b):
    module = torch.nn.Linear(4, 4, bias=False)
    module.load_state_dict({"weight": state[b]})
    state[a] = module.state_dict()["weight"]


def _over_its_storage(state, a, b):
    storage = state[b].storage() if torch.__version__ < "2" else state[b].untyped_storage()
    state[a] = torch.empty(0).set_(storage, state[b].storage_offset(), (4, 4), state[b].stride())


STEPS = {
    "into a new module": _into_a_new_module,
    "loaded by a module": _loaded_by_a_module,
    "save and load": _saved_and_loaded,
    "over its storage": _over_its_storage,
    "pickle": lambda s, a, b: s.update({a: pickle.loads(pickle.dumps(s[b]))}),
    "shallow copy": lambda s, a, b: s.update({a: copy.copy(s[b])}),
    "as an array": lambda s, a, b: s.update({a: torch.from_numpy(np.asarray(s[b]).copy())}),
    "dlpack": lambda s, a, b: s.update({a: torch.from_dlpack(s[b]).clone()}),
    "a new tensor": lambda s, a, b: s.update({a: torch.tensor(s[b])}),
    "as a tensor": lambda s, a, b: s.update({a: torch.as_tensor(s[b])}),
    "the old constructor": lambda s, a, b: s.update({a: torch.FloatTensor(s[b])}),
    "set": lambda s, a, b: s.update({a: torch.empty(0).set_(s[b])}),
    "as other bits": lambda s, a, b: s[a].view(torch.int32).bitwise_and_(-1 << 20),
    "share memory": lambda s, a, b: s[a].share_memory_(),
    "apply": lambda s, a, b: s[a].apply_(abs),
    "initialise": lambda s, a, b: torch.nn.init.eye_(s[a]),
    "several at once": lambda s, a, b: torch._foreach_add_([s[a], s[b]], 1),
    "write through numpy": _through_numpy,
    "assign data": _new_data,
    "share data": _shared_data,
    "assign a row": _one_row,
    "write into data": lambda s, a, b: s[a].data.mul_(2),
    "write into a view": lambda s, a, b: s[a][:, 1:3].add_(1),
    "write nothing new": lambda s, a, b: s[a].mul_(1),
    "copy into": lambda s, a, b: s[a].copy_(s[b].clone()),
    "out": lambda s, a, b: torch.add(s[b].clone(), 1, out=s[a]),
    "alias": lambda s, a, b: s.update({a: s[b]}),
    "detach": lambda s, a, b: s.update({a: s[b].detach()}),
    "clone": lambda s, a, b: s.update({a: s[b].clone()}),
    "deep copy": lambda s, a, b: s.update({a: copy.deepcopy(s[b])}),
    "transpose": lambda s, a, b: s.update({a: s[b].t()}),
    "contiguous": lambda s, a, b: s.update({a: s[b].contiguous()}),
    "reshape": lambda s, a, b: s.update({a: s[b].reshape(-1).reshape(4, 4)}),
    "float": lambda s, a, b: s.update({a: s[b].float()}),
    "join": lambda s, a, b: s.update({a: torch.cat(s[b].chunk(2)[::-1])}),
    "from a list": lambda s, a, b: s.update({a: torch.tensor(s[b].tolist())}),
    "parameter": lambda s, a, b: s.update({a: torch.nn.Parameter(s[b], requires_grad=False)}),
    "print": lambda s, a, b: repr(s[a]),
    "compare addresses": lambda s, a, b: s[a].data_ptr() == s[b].data_ptr() and s.update({a: s[a] + 1}),
}


def test_any_series_of_operations_ends_as_with_real_tensors():
    draw, pairs, wrong = random.Random(0), list(itertools.permutations("abc", 2)), []
    for _ in range(1500):
        series = [(draw.choice(list(STEPS)), *draw.choice(pairs)) for _ in range(draw.randint(1, 4))]

        def hook(state, series=series):
            for step, a, b in series:
                STEPS[step](state, a, b)

        real = {name: torch.arange(16.0).view(4, 4) + 20 * n for n, name in enumerate("abc")}
        found, _ = run_hook("the hook", hook, {name: from_torch(each.clone()) for name, each in real.items()}, {})
        hook(real)
        wrong += [] if all(torch.equal(to_torch(found[name]), real[name]) for name in real) else [series]
    assert not wrong, sorted(wrong, key=len)[:8]


FC1 = "encoder.layers.0.fc1.weight"


def _loaded_with_hooks(words):
    """Neither hook has a name, and the second returns a new state dict."""
    register_upgrade_hook(lambda state, _: state[FC1].mul_(2))
    register_upgrade_hook(lambda state, _: {**state, FC1: state[FC1] + 1})
    return training.loaded(words)["weights"]


def test_a_large_tensor_that_hooks_compute_reaches_every_rank(tmp_path):
    words = made_up.translation(tmp_path, "--encoder-ffn-embed-dim", 4000)
    saved = made_up.built(words, tmp_path / "x.pt")
    found = run(_loaded_with_hooks, [*words, *legacy.FSDP, "--finetune-from-model", tmp_path / "x.pt"], ranks=2)
    training.assert_same(found, {**saved, FC1: saved[FC1] * 2 + 1})


_DOUBLING = f"""
from fairseq_ckpt_upgrade import register_upgrade_hook

@register_upgrade_hook
def double(state_dict, name):
    state_dict["{FC1}"].mul_(2)
"""


def test_a_hook_does_not_change_its_own_result_again(tmp_path):
    saved = made_up.built(made_up.translation(tmp_path), tmp_path / "0.pt")
    (folder := tmp_path / "doubling").mkdir()
    (folder / "__init__.py").write_text(_DOUBLING)
    for number in (0, 1):
        run(tool, "upgrade", tmp_path / f"{number}.pt", "-o", tmp_path / f"{number + 1}.pt", "--user-dir", folder)
        assert torch.equal(training.read(tmp_path / f"{number + 1}.pt")["model"][FC1], saved[FC1] * 2)


class _Growing(torch.nn.Module):
    def upgrade_state_dict_named(self, state, name):
        self.gate = torch.nn.Parameter(state["gate"].clone())
        self.register_buffer("table", state["table"])
        self.head = torch.nn.Linear(2, 2)
        self.head.weight.data, self.head.bias = state["head.weight"], torch.nn.Parameter(state["head.bias"])


def test_what_a_models_method_builds_from_the_state_dict_is_torchs_own(tmp_path):
    saved = {name: torch.randn(2, 2) for name in ("gate", "table", "head.weight")}
    torch.save(saved := {**saved, "head.bias": torch.randn(2)}, tmp_path / "x.pt")
    load_into(model := _Growing(), tmp_path / "x.pt")
    training.assert_same(model.state_dict(), saved)
    assert [type(each) for each in (*model.parameters(), *model.buffers())] == [*[torch.nn.Parameter] * 3, torch.Tensor]


def test_a_parameter_that_is_not_contiguous_is_filled(tmp_path):
    saved, model = (torch.nn.Conv2d(3, 4, 2) for _ in range(2))
    torch.save(saved.state_dict(), tmp_path / "x.pt")
    load_into(model.to(memory_format=torch.channels_last), tmp_path / "x.pt")
    assert not model.weight.is_contiguous()
    training.assert_same(model.state_dict(), saved.state_dict())
