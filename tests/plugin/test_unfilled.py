"""A model for decoding is built without random values, unless any would show. Stock fairseq is the judge."""

import pytest
import torch
from fairseq import checkpoint_utils, models
from fairseq.models.transformer import TransformerModel
from support import census, legacy, made_up, training
from support.commands import PLUGIN, fairseq, hypotheses
from support.processes import run, run_each
from torch import nn


def _drawn(model):
    model.register_buffer("unsaved", torch.randn(3), persistent=False)


def _filled(model):
    model.register_buffer("unsaved", nn.init.uniform_(torch.empty(3)), persistent=False)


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
    model.unsaved = nn.Parameter(nn.init.normal_(torch.empty(3)))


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


def _with(addition, path):
    """What the addition holds, all other tensors, and how often the model was built."""
    built = []

    @models.register_model(addition.__name__)
    class Model(TransformerModel):
        @classmethod
        def build_model(cls, args, task):
            built.append(addition)
            addition(model := super().build_model(args, task))
            return model

    models.register_model_architecture(addition.__name__, addition.__name__)(lambda args: None)
    torch.manual_seed(5)
    overrides = {"arch": addition.__name__, "_name": addition.__name__, "data": str(path.parent)}
    (model,), _ = checkpoint_utils.load_model_ensemble([str(path)], overrides, strict=addition is not _lacking)
    unsaved = model.unsaved() if addition is _hidden else model.unsaved.detach()
    return {**training.learned(model.state_dict()), "unsaved": unsaved}, len(built)


def test_what_no_file_fills_gets_the_value_that_stock_gives_it():
    cases = {each.__name__: (each, legacy.model("transformer_0102_adam")) for each in ADDITIONS}
    ours, theirs = (run_each(_with, cases, patches=patches) for patches in ("plugin", "stock"))
    for name, (tensors, _) in theirs.items():
        training.assert_same(ours[name][0], tensors)
    assert [name for name, (_, builds) in ours.items() if builds == 1] == ["_constant"]


def _whole_state(path):
    """With unsaved buffers and plain attributes, and whether any random number was drawn."""
    torch.manual_seed(5)
    before = torch.get_rng_state()
    (model,), _ = checkpoint_utils.load_model_ensemble([str(path)])
    drew, found = not torch.equal(before, torch.get_rng_state()), {}
    for prefix, module in model.named_modules():
        for hook in module._forward_pre_hooks.values():  # weight_norm's, before which the weight is stale
            hook(module, ())
        held = {**vars(module), **module._parameters, **module._buffers}
        found.update({f"{prefix}.{name}": value.detach() for name, value in held.items() if torch.is_tensor(value)})
    return found, drew


def _both_ways(paths):
    drew = []
    for path in paths:
        quick, any_drawn = _whole_state(path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FAIRSEQ_CKPT_UPGRADE_INITIALISE", "1")
            slow, slow_drew = _whole_state(path)
        assert slow_drew
        assert quick.keys() == slow.keys(), path
        assert [name for name in slow if not torch.equal(quick[name], slow[name])] == [], path
        drew += [path.stem] * any_drawn
    return drew


@pytest.mark.parametrize("which", ["some", "all"])
def test_each_architecture_comes_out_as_it_does_the_slow_way(which, tmp_path):
    some = ("wav2vec2", "wav2vec_ctc", "roberta", "mbart_base", "fconv", "lstm", "s2t_transformer_s")
    chosen = [arch for arch in census.architectures() if which == "all" or arch in some]
    run(census.saved, census.write_data(tmp_path, made_up.words(44)), chosen, patches="cpu")
    assert len(chosen) >= len(some)
    assert not set(some) & set(run(_both_ways, [tmp_path / f"{arch}.pt" for arch in chosen]))


def test_sampling_with_a_seed_gives_stocks_translations(data):
    words = [data, "--path", legacy.model("mbart_like"), *legacy.multilingual_task(), "-s", "en_XX", "-t", "es_XX"]
    words += ["--gen-subset", "valid", "--cpu", "--num-workers", 0, "--sampling", "--beam", 1, "--temperature", 5]
    ours, theirs = fairseq("generate", *words, *PLUGIN), fairseq("generate", *words, patches="cpu")
    assert hypotheses(ours) == hypotheses(theirs)
