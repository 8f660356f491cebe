"""A model for decoding is built without random values, unless a program could tell. Stock fairseq is the judge.

Workers are forks of one unseeded process, so torch's generator starts in the same state in all of them.
"""

import functools
import importlib
import sys
import threading

import pytest
import torch
from fairseq import checkpoint_utils, models
from fairseq.models.transformer import TransformerModel
from support import census, legacy, made_up, training
from support.commands import PLUGIN, fairseq, hypotheses
from support.processes import run, run_each
from torch import nn

PATH = legacy.model("transformer_0102_adam")


def _drawn(model):
    model.register_buffer("unsaved", torch.randn(3), persistent=False)


def _filled(model):
    model.register_buffer("unsaved", nn.init.uniform_(torch.empty(30)), persistent=False)


def _derived(model):
    model.unsaved = model.encoder.layers[0].fc1.weight.detach().sum(0)


def _assigned(model):
    model.unsaved = torch.zeros(3)
    model.unsaved[1] = model.encoder.layers[0].fc1.weight.detach()[0, 0]


def _hidden(model):
    kept = [torch.rand(2)]
    model.unsaved = lambda: kept[0]


def _looked_at(model):
    try:
        model.unsaved = torch.tensor(model.encoder.layers[0].fc1.weight[0, 0].item())
    except Exception:
        model.unsaved = torch.zeros(())


def _lacking(model):
    model.unsaved = nn.Parameter(nn.init.normal_(torch.empty(30)))


def _own_generator(model):
    generator = torch.Generator().manual_seed(1)
    model.encoder.layers[0].fc1.weight.data.normal_(generator=generator)
    model.unsaved = torch.randn(3, generator=generator)


def _sparse(model):
    model.unsaved = torch.eye(3).to_sparse().to_dense()


def _after_another_model(model):
    checkpoint_utils.load_model_ensemble([str(path := legacy.model("transformer_090_sgd"))], {"data": str(path.parent)})
    _drawn(model)


def _upgraded(model):
    model.unsaved = nn.Parameter(torch.zeros(3))
    type(model).upgrade_state_dict = lambda _, state_dict: state_dict.update(unsaved=torch.randn(3))


def _constant(model):
    model.register_buffer("unsaved", torch.arange(3.0).cos(), persistent=False)


ADDITIONS = (_drawn, _filled, _derived, _assigned, _hidden, _looked_at, _lacking, _constant)
ADDITIONS += (_own_generator, _sparse, _after_another_model, _upgraded)


def _with(addition, path, as_fairseqs_own=True):
    """What the addition holds, all other tensors, and how often the model was built."""
    built, start = [], torch.get_rng_state()
    if as_fairseqs_own:  # only fairseq's own classes are ever built without values
        sys.modules["fairseq_ckpt_upgrade.engine.live.unfilled"]._KNOWN_CODE += (__name__,)

    @models.register_model(addition.__name__)
    class Model(TransformerModel):
        @classmethod
        def build_model(cls, args, task):
            built.append(addition)
            addition(model := super().build_model(args, task))
            return model

    models.register_model_architecture(addition.__name__, addition.__name__)(lambda args: None)
    overrides = {"arch": addition.__name__, "_name": addition.__name__, "data": str(path.parent)}
    (model,), _ = checkpoint_utils.load_model_ensemble([str(path)], overrides, strict=addition is not _lacking)
    torch.set_rng_state(start)
    unsaved = model.unsaved() if addition is _hidden else model.unsaved.detach()
    return {**training.learned(model.state_dict()), "unsaved": unsaved}, len(built)


def test_what_no_file_fills_gets_the_value_that_stock_gives_it():
    cases = {each.__name__: (each, PATH) for each in ADDITIONS}
    ours, theirs = (run_each(_with, cases, patches=patches) for patches in ("plugin", "stock"))
    for name, (tensors, _) in theirs.items():
        training.assert_same(ours[name][0], tensors)
    assert {name for name, (_, builds) in ours.items() if builds == 1} >= {"_constant", "_drawn"}


@functools.lru_cache(maxsize=None)
def _table():
    return torch.empty(64).normal_()


def _cached(model):
    model.unsaved = _table()


def _inside_fairseqs_class(path):
    build = TransformerModel.build_embedding
    TransformerModel.build_embedding = lambda *arguments: (build(*arguments), _table())[0]
    checkpoint_utils.load_model_ensemble([str(path)], {"data": str(path.parent)})
    return {"unsaved": _table()}, None


@pytest.mark.parametrize(
    "call", [(_with, _cached, PATH, False), (_inside_fairseqs_class, PATH)], ids=["own", "patched"]
)
def test_a_table_that_a_users_code_caches_has_stocks_values(call):
    training.assert_same(*(run(*call, patches=patches)[0] for patches in ("plugin", "stock")))


def _numbers_after_a_load(seed, plugin_after_seeding=False):
    if seed is not None:
        torch.manual_seed(seed)
    if plugin_after_seeding:
        for name in [name for name in sys.modules if name.startswith("fairseq_ckpt_upgrade")]:
            del sys.modules[name]
        importlib.import_module("fairseq_ckpt_upgrade")
    before = torch.get_rng_state()
    checkpoint_utils.load_model_ensemble([str(PATH)] * 2, {"data": str(PATH.parent)})
    return not torch.equal(before, torch.get_rng_state()), torch.rand(4).tolist()


@pytest.mark.parametrize("seed", [0, 5, 2**63 + 5])
def test_a_seeded_program_draws_stocks_numbers_afterwards(seed):
    theirs = run(_numbers_after_a_load, seed, patches="stock")
    assert run(_numbers_after_a_load, seed) == theirs
    assert run(_numbers_after_a_load, seed, True, patches=None) == theirs


def _drawn_by_another_thread():
    drawn, done = [], threading.Event()

    def draw():
        while not done.wait(0.001):
            drawn.append(torch.rand(1, dtype=torch.float64).item())

    (thread := threading.Thread(target=draw)).start()
    checkpoint_utils.load_model_ensemble([str(PATH)], {"data": str(PATH.parent)})
    done.set()
    thread.join()
    return drawn


def test_another_thread_never_draws_a_number_twice():
    drawn = run(_drawn_by_another_thread)
    assert len(set(drawn)) == len(drawn) > 0


def _watch_loads():
    """Return a list that will tell of each finished load whether its model was built without values."""
    from fairseq_ckpt_upgrade.plugin import decoding

    seen, load = [], decoding.load_weights
    decoding.load_weights = lambda *arguments: (load(*arguments), seen.append(arguments[-1] is not None))
    return seen


def _whole_state(path):
    """With unsaved buffers, plain attributes and the generator."""
    torch.manual_seed(1)
    (model,), _ = checkpoint_utils.load_model_ensemble([str(path)])
    found = {"generator": torch.get_rng_state()}
    for prefix, module in model.named_modules():
        for hook in module._forward_pre_hooks.values():  # weight_norm's, before which the weight is stale
            hook(module, ())
        held = {**vars(module), **module._parameters, **module._buffers}
        found.update({f"{prefix}.{name}": value.detach() for name, value in held.items() if torch.is_tensor(value)})
    return found


def _both_ways(paths):
    """Return the names of those that were built with values both times."""
    seen = _watch_loads()
    firsts = [(_whole_state(path), seen[-1]) for path in paths]
    sys.modules["fairseq_ckpt_upgrade.plugin.decoding"].can_build_unfilled = lambda *_: False
    for path, (quick, _) in zip(paths, firsts):
        slow = _whole_state(path)
        assert not seen[-1]
        assert quick.keys() == slow.keys(), path
        assert [name for name in slow if not torch.equal(quick[name], slow[name])] == [], path
    return [path.stem for path, (_, quickly) in zip(paths, firsts) if not quickly]


@pytest.mark.parametrize("which", ["some", pytest.param("all", marks=pytest.mark.slow)])
def test_each_architecture_comes_out_as_it_does_the_slow_way(which, tmp_path):
    some = ("wav2vec2", "wav2vec_ctc", "roberta", "mbart_base", "fconv", "lstm", "s2t_transformer_s")
    chosen = [arch for arch in census.architectures() if which == "all" or arch in some]
    run(census.saved, census.write_data(tmp_path, made_up.words(44)), chosen, patches="cpu")
    assert len(chosen) >= len(some)
    assert not set(some) & set(run(_both_ways, [tmp_path / f"{arch}.pt" for arch in chosen]))


def _generating(data):
    words = [data, "--path", legacy.model("mbart_like"), *legacy.multilingual_task(), "-s", "en_XX", "-t", "es_XX"]
    return [*words, "--gen-subset", "valid", "--cpu", "--num-workers", 0, "--seed", 3]


def _quick_in_generate(words):
    seen, sys.argv = _watch_loads(), ["fairseq-generate", *map(str, words)]
    importlib.import_module("fairseq_cli.generate").cli_main()
    return seen


def test_fairseq_generate_takes_the_quick_build_although_it_seeds(data):
    assert run(_quick_in_generate, [*_generating(data), *PLUGIN]) == [True]


def test_sampling_with_a_seed_gives_stocks_translations(data):
    words = [*_generating(data), "--sampling", "--beam", 1, "--temperature", 5]
    ours, theirs = fairseq("generate", *words, *PLUGIN), fairseq("generate", *words, patches="cpu")
    assert hypotheses(ours) == hypotheses(theirs)
