"""Every architecture that fairseq registers: saved by stock, loaded, upgraded, and rebuilt from `inspect --flags`."""

import dataclasses
import re
import shlex

import pytest
from fairseq import checkpoint_utils, models, tasks
from fairseq.dataclass.configs import GenerationConfig
from fairseq.tasks.audio_pretraining import InferredW2vConfig
from support import census, hydra_runs, made_up, training
from support.commands import refusal, tool
from support.legacy import ROOT
from support.processes import run

import fairseq_ckpt_upgrade
from fairseq_ckpt_upgrade.catalog.fields import FIELDS
from fairseq_ckpt_upgrade.catalog.structure import Structure

WORDS = made_up.words(44)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The first architecture of each model."""
    folder = census.write_data(tmp_path_factory.mktemp("census"), WORDS)
    first = {models.ARCH_MODEL_NAME_REGISTRY[arch]: arch for arch in reversed(census.architectures())}
    return folder, run(census.saved, folder, [a for a in census.architectures() if a in first.values()], patches="cpu")


def _decoded(path):
    return training.learned(checkpoint_utils.load_model_ensemble([str(path)])[0][0].state_dict())


def _rebuilt(folder, path):
    flags = shlex.split(tool("inspect", path, "--flags"))
    cfg = [folder, *flags, *made_up.TINY] if "--arch" in flags else hydra_runs.composed(folder, flags)
    job = training.Run(cfg)
    report = fairseq_ckpt_upgrade.load_into(job.trainer.get_model(), path)
    assert report.new + report.unused + report.warnings == []
    return job.weights()


def _each(check, names):
    failures = {}
    for name in names:
        try:
            check(name)
        except (Exception, SystemExit) as error:
            failures[name] = f"{type(error).__name__}: {error}"[:600]
    return failures


def _under_the_plugin(folder, weights):
    def check(arch):
        path = folder / f"{arch}.pt"
        training.assert_same(_decoded(path), weights[arch])
        training.assert_same(_rebuilt(folder, path), weights[arch])
        pretrained = ["--pretrained", folder / "hubert.pt"] * (arch == "hubert_ctc")
        tool("upgrade", path, "-o", folder / "upgraded" / path.name, *pretrained)

    return _each(check, weights)


def _in_stock(folder, weights):
    return _each(lambda arch: training.assert_same(_decoded(folder / f"{arch}.pt"), weights[arch]), weights)


@pytest.mark.parametrize("which", ["first", "others"])
def test_each_architecture_loads_upgrades_and_is_rebuilt_from_its_flags(which, saved):
    folder, weights = saved
    if which == "others":
        weights = run(
            census.saved, folder, [arch for arch in census.architectures() if arch not in weights], patches="cpu"
        )
    assert len(weights) >= 40
    assert run(_under_the_plugin, folder, weights) == {}
    assert run(_in_stock, folder / "upgraded", weights, patches="stock") == {}


def _with_other_rows(folder, weights):
    """A tensor that grows with the dictionary has each old symbol's row, and no other tensor changes."""

    def check(arch):
        found, grown = _decoded(folder / f"{arch}.pt"), 0
        for name, old in weights[arch].items():
            if found[name].shape != old.shape:
                # The reversed words lie between the specials, with what the task puts there, and what it appends.
                lead = 4 + (arch in ("xlm_base", "transformer_from_pretrained_xlm"))
                rows = [*range(lead), *range(lead + len(WORDS), lead, -1), *range(lead + len(WORDS) + 1, len(old) + 1)]
                found[name], grown = found[name][rows], grown + 1
        training.assert_same(found, weights[arch])
        assert grown

    return _each(check, weights)


def test_each_familys_rows_follow_another_dictionary(saved, tmp_path):
    folder, weights = saved
    new = census.write_data(tmp_path, ["new", *WORDS[::-1]])
    refused = {**dict.fromkeys(("wav2vec", "wav2vec2", "s2spect_transformer"), "no tensor"), "fconv_lm": "adaptive"}
    # These number their own units, or are built around another file with the old rows.
    left_out = ("s2ut_transformer", "s2ut_conformer", "roberta_enc_dec")
    moved = {}
    for arch in weights:
        model = models.ARCH_MODEL_NAME_REGISTRY[arch]
        words = ["upgrade", folder / f"{arch}.pt", "-o", new / f"{arch}.pt", "--to-dict", new / "dict.txt"]
        if model in refused:
            assert refused[model] in refusal(*words)
        elif model not in left_out:
            tool(*words, *["--pretrained", folder / "hubert.pt"] * (arch == "hubert_ctc"))
            moved[arch] = weights[arch]
    assert run(_with_other_rows, new, moved, patches="stock") == {}


def _table(weights):
    """The manual's rows, by family."""
    rows = {}
    for arch, tensors in weights.items():
        structure = Structure(tensors)
        kinds = {found.kind for name in tensors if (found := structure.rows(name))}
        classes, by_symbol = rows.setdefault(structure.main.name, (set(), set()))
        classes.add(models.ARCH_MODEL_NAME_REGISTRY[arch])
        by_symbol.add("Yes" if kinds else "No")
    return {
        f"| {family} | {', '.join(f'`{name}`' for name in sorted(classes))} | {max(by_symbol)} |"
        for family, (classes, by_symbol) in rows.items()
    }


def test_the_manuals_table_is_the_census(saved):
    text = (ROOT / "docs" / "models.md").read_text()
    wanted = _table(saved[1]) | {f"| `{name}` | {reason} |" for name, reason in census.EXCEPTIONS.items()}
    tables = re.search(r"## The families(.*?)\n## ", text, re.DOTALL)[1]
    rows = {line for line in tables.splitlines() if line.startswith("| ") and "`" in line}
    assert rows == wanted, "\n".join(sorted(wanted))
    assert {models.ARCH_MODEL_NAME_REGISTRY[arch] for arch in saved[1]} | set(census.EXCEPTIONS) == set(
        models.MODEL_REGISTRY
    )


def test_the_catalogs_fields_are_fairseqs():
    inner = {"eval_wer_config": GenerationConfig, "inferred_w2v_config": InferredW2vConfig}
    real = {"task": tasks.TASK_DATACLASS_REGISTRY, "model": models.MODEL_DATACLASS_REGISTRY, "inner": inner}
    for group, named in FIELDS.items():
        for name, fields in named.items():
            assert sorted(fields) == sorted(f.name for f in dataclasses.fields(real[group][name]) if f.name != "_name")
