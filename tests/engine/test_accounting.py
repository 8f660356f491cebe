"""Every stored setting is accounted for, and a refusal's fix works at the door that the user came through."""

import logging
import os
import shlex

import pytest
from fairseq import checkpoint_utils
from fairseq.models import ARCH_MODEL_REGISTRY, MODEL_REGISTRY
from fairseq.models.transformer_lm import TransformerLanguageModel
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_REGISTRY
from support import legacy, made_up, training
from support.commands import PLUGIN, fairseq, refusal, tool
from support.legacy import DATA, ZOO
from support.processes import Refused, run, run_each

from fairseq_ckpt_upgrade.catalog.registered import REGISTERED_NAMES
from fairseq_ckpt_upgrade.errors import UpgradeError

LM, SPEECH = "transformer_lm_080", ZOO / "wav2vec2_large_2021" / "model.pt"


def lm_with(folder, **settings):
    made_up.copied(DATA / LM, folder)
    return made_up.edited(folder / "model.pt", LM, lambda content: vars(content["args"]).update(settings))


def speech_with(path, group, **settings):
    return made_up.edited(path, SPEECH, lambda content: content["cfg"][group].update(settings))


def _told(path, **overrides):
    """What a load logs, or its refusal."""
    lines, logger = [], logging.getLogger("fairseq_ckpt_upgrade")
    logger.setLevel(logging.INFO)
    logger.filters = [lambda record: lines.append(record.getMessage())]
    try:
        checkpoint_utils.load_model_ensemble_and_task([str(path)], overrides)
    except UpgradeError as error:
        return f"REFUSED {error}"
    return f"LOADED {lines}"


# A key's group, name and value. Then whether it loads (None: unnamed), `upgrade` keeps it, and an export takes it.
TABLE = {
    "for training": ("task", "eval_wer", True, True, False, True),
    "idle": ("model", "adp_num", -1, None, True, True),
    "lacking": ("model", "adp_num", 2, False, True, False),
    "off, where stock stops": ("task", "mine", 0, True, False, True),
    "off": ("model", "mine", False, True, True, True),
    "on": ("model", "mask_future", True, True, True, False),
    "on, where stock stops": ("task", "mine", "yes", False, True, False),
}


def test_each_standing_of_a_key_in_a_load_an_upgrade_and_an_export(tmp_path):
    paths = {
        case: speech_with(tmp_path / f"{n}.pt", row[0], **{row[1]: row[2]})
        for n, (case, row) in enumerate(TABLE.items())
    }
    told = run_each(_told, {case: (path,) for case, path in paths.items()})
    for case, (group, key, value, loads, kept, exports) in TABLE.items():
        assert told[case].startswith("REFUSED" if loads is False else "LOADED"), told[case]
        assert (f"{group}.{key}" in told[case]) == (loads is not None), case
        tool("upgrade", paths[case], "-o", out := tmp_path / "out" / paths[case].name)
        content = training.read(out)
        assert (key in content["cfg"][group]) == kept, case
        moved = content["fairseq_ckpt_upgrade"].get("moved_settings", {}).get("values")
        assert moved == ({"task.mine": value} if case == "off, where stock stops" else None)
        words = ["export", paths[case], "-o", tmp_path / "hf", "--to", "transformers", "--dry-run"]
        assert exports or key in refusal(*words).replace("-", "_")
        tool(*words, *([] if exports else ["--set", f"{key}=None"]))
    loading = {case: (tmp_path / "out" / paths[case].name,) for case, row in TABLE.items() if row[3] is not False}
    assert all(text.startswith("LOADED") for text in run_each(_told, loading, patches="stock").values())


def test_one_refusal_lists_all_keys_and_quotes_a_strangers_text(tmp_path):
    path = lm_with(tmp_path / "in", **{"mine": 1, "a b;$(x)": "y", "-z": True}, arch="my_wait_k_model")
    words = ["export", path, "-o", tmp_path / "hf", "--to", "transformers"]
    tool(*words, *shlex.split(refusal(*words).rpartition(", pass ")[2]))


def _follow_in_python(folder):
    found = []
    doors = {
        "loader": lambda **given: checkpoint_utils.load_model_ensemble_and_task([f"{folder}/model.pt"], **given),
        "hub": lambda **given: TransformerLanguageModel.from_pretrained(str(folder), **given),
    }
    for load in doors.values():
        try:
            load()
        except UpgradeError as error:
            found.append(fix := str(error).rpartition(", pass ")[2])
            load(**eval(f"dict({fix})"))
    return found


def _finetune(words):
    return training.Run(words).load().report


def test_a_refusal_spells_a_fix_that_works_at_each_door(tmp_path):
    path = lm_with(tmp_path / "in", alibi=True)
    assert run(_follow_in_python, path.parent) == ["arg_overrides={'alibi': None}", "alibi=None"]
    words = [path.parent, "--path", path, "--task", "language_modeling", "--cpu", "--dataset-impl", "raw", *PLUGIN]
    words += ["--num-workers", 0, "--tokens-per-sample", 16, "--max-tokens", 64]
    (path.parent / "test").write_text(" ".join(made_up.words_of(path.parent / "dict.txt")[:9]))
    fix = fairseq("eval_lm", *words, status=2).strip().rpartition(", pass ")[2]
    assert "Perplexity" in fairseq("eval_lm", *words, *shlex.split(fix))
    finetune = [*legacy.command(LM), "--finetune-from-model", path]
    with pytest.raises(Refused, match=r"nllb branch.*pass --upgrade-set alibi=None$"):
        run(_finetune, finetune)
    assert "finetune from" in run(_finetune, [*finetune, "--upgrade-set", "alibi=None"])


def _refusal_with_a_task(path):
    try:
        TransformerLanguageModel.from_pretrained(str(path.parent), task="mine")
    except UpgradeError as error:
        return str(error)


def test_an_overridden_task_is_not_blamed_on_the_data(tmp_path):
    assert "its task is mine, which this fairseq does not have" in run(_refusal_with_a_task, lm_with(tmp_path / "in"))


def test_set_changes_what_is_stored(tmp_path):
    sets = ["model.activation_fn=relu", "normalize=False", "task.min_sample_size=7", "conv_pos_batch_norm=false"]
    tool("upgrade", SPEECH, "-o", tmp_path / "x.pt", *(f"--set={each}" for each in sets))
    model, task = (training.read(tmp_path / "x.pt")["cfg"][group] for group in ("model", "task"))
    assert (model["activation_fn"], model["conv_pos_batch_norm"]) == ("relu", False)
    assert (task["normalize"], task["min_sample_size"]) == (False, 7)
    ctc = ZOO / "wav2vec2_ctc_0102" / "model.pt"
    tool("upgrade", ctc, "-o", tmp_path / "y.pt", "--set", "w2v_args.model.encoder_attention_heads=1")
    assert training.read(tmp_path / "y.pt")["args"].w2v_args.encoder_attention_heads == 1


@pytest.mark.parametrize("command", ["inspect", "verify", "diff", "average", "upgrade", "export", "prune"])
def test_a_bad_set_is_refused_by_every_command(command, tmp_path):
    more = {"diff": [legacy.model(LM)], "export": ["--to", "fairseq"], "prune": ["--corpus", DATA / LM / "dict.txt"]}
    output = [] if command in ("inspect", "verify", "diff") else ["-o", tmp_path / "x"]
    words = [command, legacy.model(LM), *more.get(command, []), *output, "--set"]
    assert "The nearest is activation_fn" in refusal(*words, "activaton_fn=gelu")
    assert "is a whole number" in refusal(*words, "decoder_layers=two")
    assert "pairs joined by '='" in refusal(*words, "decoder_layers")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"activation_fn": "gelu"},
        {"decoder_attention_heads": 2},
        {"no_scale_embedding": True},
        {"alibi": True},
        {"mine": 3},
    ],
    ids=str,
)
def test_diff_and_average_see_a_setting_that_decides_the_output(change, tmp_path):
    other, ((key, _),) = lm_with(tmp_path / "other", **change), change.items()
    assert key in tool("diff", legacy.model(LM), other, status=1)
    words = ["average", legacy.model(LM), other, "-o", tmp_path / "mean.pt"]
    tool(*words, *shlex.split(refusal(*words).rpartition(", or pass ")[2]))
    tool("diff", legacy.model(LM), lm_with(tmp_path / "same", dropout=0.7, seed=9))


def test_diff_checks_the_checksums_of_what_it_reads(tmp_path):
    tool("upgrade", legacy.model(LM), "-o", path := tmp_path / "x.pt", "--weights-only")
    data = bytearray(path.read_bytes())
    data[data.index(training.read(path)["model"]["decoder.layers.0.fc1.weight"].numpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)
    assert "checksum" in refusal("diff", legacy.model(LM), path)


def _registered():
    names = {kind: set(REGISTRIES[kind]["registry"]) for kind in ("criterion", "optimizer", "lr_scheduler")}
    return {"arch": {*ARCH_MODEL_REGISTRY, *MODEL_REGISTRY}, "task": set(TASK_REGISTRY), **names}


def test_the_registered_names_are_fairseqs():
    assert run(_registered, patches="stock") == REGISTERED_NAMES
