"""Other kinds of model, as old revisions saved them on a machine that is gone: each gets what mBART has."""

import json
import os
import shlex
import shutil

import pytest
import torch
from support import hydra_runs, made_up, training, zoo
from support.commands import refusal, tool
from support.legacy import ZOO
from support.processes import run

FILES = {name: ZOO / name / "model.pt" for name in zoo.NAMES}


def _named(name):
    return ["--pretrained", zoo.PRETRAINED[name]] if name in zoo.PRETRAINED else []


def test_each_gives_its_revisions_outputs():
    overrides = {name: {"w2v_path": str(path)} for name, path in zoo.PRETRAINED.items()}
    gaps = run(zoo.gaps, FILES, overrides)
    assert len(gaps) == 14
    assert max(gaps.values()) < 1e-4, gaps


def _each_from_its_folder(folders):
    """As `from_pretrained` opens a folder, from another working folder."""
    from fairseq import hub_utils

    os.chdir("/")
    return {name: zoo.gap(hub_utils.from_pretrained(str(path))["models"][0], name) for name, path in folders.items()}


def test_stock_fairseq_loads_each_upgrade_average_and_export(tmp_path):
    for name, path in FILES.items():
        source = shutil.copytree(path.parent, tmp_path / "gone" / name) / "model.pt"
        listed = json.loads(tool("inspect", path, "--json", *_named(name)))
        report = tool("upgrade", path, "-o", tmp_path / f"{name}.pt", *_named(name))
        assert all(key in report for key in listed["repairs"])
        assert json.loads(tool("inspect", tmp_path / f"{name}.pt", "--json"))["repairs"] == {}
        assert tool("diff", path, tmp_path / f"{name}.pt") == "no difference\n"
        tool("average", path, tmp_path / f"{name}.pt", "-o", tmp_path / f"{name}.mean.pt", *_named(name))
        tool("export", source, "--to", "fairseq", "-o", tmp_path / "first" / name, *_named(name))
        assert "is sound" in tool("verify", tmp_path / "first" / name / "model.pt")
    shutil.rmtree(tmp_path / "gone")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    for file in (file for file in moved.rglob("*") if file.is_file()):
        assert not any(place in file.read_bytes() for place in (b"/checkpoint/someone", bytes(tmp_path))), file
    for gaps in (
        run(zoo.gaps, {name: tmp_path / f"{name}.pt" for name in FILES}, patches="stock"),
        run(zoo.gaps, {name: tmp_path / f"{name}.mean.pt" for name in FILES}, patches="stock"),
        run(_each_from_its_folder, {name: moved / name for name in FILES}, patches="stock"),
    ):
        assert max(gaps.values()) < 1e-4, gaps


def test_an_export_with_subfolders_replaces_only_its_own_files(tmp_path):
    words = ["export", FILES["roberta_head_090"], "--to", "fairseq", "-o", tmp_path]
    (tmp_path / "label").mkdir()
    (tmp_path / "label" / "train.idx").write_text("theirs")
    tool(*words)
    (tmp_path / "model.pt").unlink()
    (tmp_path / "dict.txt").unlink()
    (theirs := tmp_path / "input0" / "dict.txt").write_text("theirs 1\n")
    assert "input0/dict.txt" in refusal(*words, "--force")
    theirs.unlink()
    tool(*words)
    tool(*words, "--force")
    assert sorted(os.listdir(tmp_path / "label")) == ["dict.txt", "train.idx"]


def _command(name, data, **more):
    """From `inspect --flags`, with the file's own optimizer and criterion."""
    flags, stored = shlex.split(tool("inspect", FILES[name], "--flags", *_named(name))), training.read(FILES[name])
    cfg = stored.get("cfg") or {}
    optimizer, criterion = (cfg[k]["_name"] if cfg else getattr(stored["args"], k) for k in ("optimizer", "criterion"))
    if "--arch" not in flags:
        named = [f"checkpoint.{key}={value}" for key, value in more.items()]
        return hydra_runs.composed(data, [*flags, f"optimizer={optimizer}", f"criterion={criterion}", *named])
    named = [word for key, value in more.items() for word in (f"--{key.replace('_', '-')}", value)]
    return [data, *flags, *made_up.TINY, "--optimizer", optimizer, "--criterion", criterion, *named]


def _old_moments(path):
    """By the bytes of each weight, since names have changed. torch keeps state in the order of the parameters."""
    stored = training.read(path)
    parameters = (t for name, t in stored["model"].items() if not name.endswith(("version", "_float_tensor")))
    unique = {tensor.numpy().tobytes(): tensor for tensor in parameters}
    state = stored["last_optimizer_state"]
    entries = [state["state"].get(index, {}) for index in state["param_groups"][0]["params"]]
    if len(entries) == 1:  # under --fp16, one vector for all
        sizes = [weight.numel() for weight in unique.values()]
        pieces = {key: value.split(sizes) for key, value in entries[0].items() if torch.is_tensor(value)}
        entries = [{k: parts[n].view_as(w) for k, parts in pieces.items()} for n, w in enumerate(unique.values())]
    assert len(entries) == len(unique), path
    found = {}
    for weight, entry in zip(unique.values(), entries):
        moments = {key: value for key, value in entry.items() if torch.is_tensor(value) and value.dim()}
        for count in (1, 3):  # attention's projections were one tensor
            for index, part in enumerate(weight.chunk(count)):
                found[part.float().numpy().tobytes()] = {
                    key: value.chunk(count)[index] for key, value in moments.items()
                }
    return found


def _resume_each():
    compared = {}
    for name, path in FILES.items():
        job, wanted = training.Run(_command(name, path.parent, restore_file=path)).load(), _old_moments(path)
        state, compared[name] = job.trainer.optimizer.optimizer.state, 0
        for key, parameter in training.learned(dict(job.trainer.get_model().named_parameters())).items():
            for moment, value in wanted[parameter.detach().numpy().tobytes()].items():
                torch.testing.assert_close(state[parameter][moment], value, rtol=0, atol=0, equal_nan=True, msg=key)
                compared[name] += 1
        assert job.trainer.get_num_updates() == training.read(path)["optimizer_history"][-1]["num_updates"]
    return compared


def test_each_resumes_with_its_moments_on_the_right_parameters():
    assert min(run(_resume_each).values()) > 15


# By model: its dictionaries, and the inputs and outputs that each of them numbers.
_PAIR = {"dict.en.txt": ["src_tokens"], "dict.de.txt": ["prev_output_tokens", "logits"]}
_JOINED = dict.fromkeys(("dict.en.txt", "dict.de.txt"), ("src_tokens", "prev_output_tokens", "logits", "word_ins"))
NUMBERED = {
    "fconv_050": _PAIR,
    "lstm_062": _PAIR,
    "lightconv_062": _JOINED,
    "levenshtein_090": _JOINED,
    "multilingual_062": {"dict.en.txt": ["prev_output_tokens", "de-en", "fr-en"]},
    "s2t_transformer_0102": {"spm_unigram50.txt": ["prev_output_tokens", "logits"]},
    "hubert_2021": {"dict.km.txt": ["label_scores"]},
    "hubert_ctc_2021": {"dict.ltr.txt": ["logits"]},
    "wav2vec2_ctc_0102": {"dict.ltr.txt": ["logits"]},
    "roberta_head_090": {"input0/dict.txt": ["src_tokens", "logits"]},
    "bart_head_090": {"input0/dict.txt": ["src_tokens", "prev_output_tokens", "logits"]},
}


def _reversed_with_one_more(name, folder):
    shutil.copytree(ZOO / name, folder, ignore=shutil.ignore_patterns("*.pt"))
    for file in NUMBERED[name]:
        made_up.write_dictionary(folder / file, ["new", *made_up.words_of(ZOO / name / file)[::-1]])
    return folder


def _gap_by_symbol(model, name):
    inputs, wanted, rows = zoo.reference(name, "input"), zoo.reference(name, "output"), {}
    for file, keys in NUMBERED[name].items():
        count = len(made_up.words_of(ZOO / name / file))
        # The specials, the words, and <mask> where the task appends it.
        rows.update(dict.fromkeys(keys, torch.tensor([*range(4), *range(count + 4, 4, -1), count + 5])))
    found = zoo.outputs(model, {key: rows[key][value] if key in rows else value for key, value in inputs.items()})
    for key in rows.keys() & wanted.keys():
        assert found[key].shape[-1] == wanted[key].shape[-1] + 1
        found[key] = found[key][..., rows[key][: wanted[key].shape[-1]]]
    return max((found[key] - wanted[key]).abs().max().item() for key in wanted)


def _offline_gaps(folder):
    return {name: _gap_by_symbol(zoo.opened(folder / f"{name}.pt")[0], name) for name in NUMBERED}


def _finetuned_gaps(folder):
    jobs = ((n, training.Run(_command(n, folder / n, finetune_from_model=FILES[n])).load()) for n in NUMBERED)
    return {name: _gap_by_symbol(job.trainer.get_model(), name) for name, job in jobs}


def test_each_old_symbol_keeps_its_score_in_another_dictionary(tmp_path):
    for name, files in NUMBERED.items():
        folder = _reversed_with_one_more(name, tmp_path / name)
        new = ",".join(str(folder / file) for file in files)
        tool("upgrade", FILES[name], "-o", tmp_path / f"{name}.pt", "--to-dict", new, *_named(name))
    for gaps in (run(_offline_gaps, tmp_path, patches="stock"), run(_finetuned_gaps, tmp_path)):
        assert max(gaps.values()) < 1e-4, gaps
    others = {
        "transformer_lm_adaptive_062": "adaptive",
        **dict.fromkeys(("wav2vec2_0102", "wav2vec2_large_2021"), "no tensor"),
    }
    assert {*NUMBERED, *others} == set(FILES)
    new = made_up.write_dictionary(
        tmp_path / "x.txt", ["new", *made_up.words_of(ZOO / "transformer_lm_adaptive_062/dict.txt")]
    )
    for name, reason in others.items():
        assert reason in refusal("upgrade", FILES[name], "-o", tmp_path / "x.pt", "--to-dict", new)


def _classes_with(name, folder, labels):
    made_up.write_dictionary(folder / "label" / "dict.txt", labels)
    job = training.Run([*_command(name, folder, finetune_from_model=FILES[name]), "--num-classes", len(labels)]).load()
    found = zoo.outputs(job.trainer.get_model(), zoo.reference(name, "input"))["classes"]
    job.save(folder / "saved.pt")
    return dict(zip(labels, found.T)), job.report


@pytest.mark.parametrize("name", ["roberta_head_090", "bart_head_090"])
def test_a_heads_rows_go_by_label(name, tmp_path):
    folder = shutil.copytree(ZOO / name, tmp_path / "data", ignore=shutil.ignore_patterns("*.pt"))
    old = made_up.words_of(folder / "label" / "dict.txt")[:3]
    found, report = run(_classes_with, name, folder, ["new", *old[::-1]])
    training.assert_same(
        {label: found[label] for label in old}, dict(zip(old, zoo.reference(name, "output")["classes"].T)), 1e-5
    )
    assert "rows (label): 3 -> 4" in report
    assert "symbols only in the second: new" in tool(
        "diff", FILES[name], folder / "saved.pt", "--weights-only", status=1
    )
