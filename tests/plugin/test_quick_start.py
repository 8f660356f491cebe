"""`fairseq-train` builds without random values, and runs as it does with them. The usual build is the judge."""

import shutil
import sys

import pytest
import torch
from support import legacy, training
from support.commands import PLUGIN, fairseq
from support.legacy import CC25, FSDP, LAYOUTS, MBART
from support.processes import launch

pytestmark = pytest.mark.slow
START = ["--finetune-from-model", legacy.model("mbart_like")]


def _train(words, quickly, meddle=None):
    """Return this rank's parameters, each update's loss and words, the generator before those, and the builds."""
    from fairseq.models.bart import BARTModel
    from fairseq.trainer import Trainer
    from fairseq_cli import train

    from fairseq_ckpt_upgrade.engine.live.unfilled import _KNOWN_CODE, Unfilled
    from fairseq_ckpt_upgrade.plugin import quick_start

    sys.modules[Unfilled.__module__]._KNOWN_CODE = (*_KNOWN_CODE, __name__)
    seen, step, construct = {"builds": [], "updates": []}, Trainer.train_step, BARTModel.__init__
    if not quickly:
        quick_start.can_advance = lambda: False

    def counted(self, *arguments):
        seen["builds"].append("quick" if Unfilled.current.get() else "usual")
        construct(self, *arguments)

    def watched(self, samples):
        seen.setdefault("generator", torch.get_rng_state().tolist())
        logged = step(self, samples)
        words = [sample["target"].tolist() for sample in samples if sample]
        seen["updates"].append((logged and float(logged["loss"]), words))
        seen["parameters"] = {name: value.detach().clone() for name, value in self.get_model().named_parameters()}
        return logged

    BARTModel.__init__, Trainer.train_step = counted, watched
    if meddle:
        meddle(Trainer)
    sys.argv = ["fairseq-train", *map(str, words)]
    train.cli_main()
    return seen


def assert_as_usual(words, folder, builds, ranks=1, meddle=None, updates=10):
    words = [*PLUGIN, *words, "--dropout", 0.3, "--attention-dropout", 0.1, "--disable-validation", "--no-save"]
    words += ["--max-update", updates, "--save-dir", folder]
    quick, usual = (launch(_train, (words, way, meddle), {}, ranks, "plugin", False)[0] for way in (True, False))
    for (_, ours), (_, theirs) in zip(quick, usual):
        assert (ours.pop("builds"), theirs.pop("builds")) == (builds, ["usual"])
        training.assert_same(ours.pop("parameters"), theirs.pop("parameters"))
        assert len(ours["updates"]) >= 10
        assert ours == theirs


HALF = ["--fp16", "--fp16-init-scale", 1]
NEW = ["--upgrade-allow-new", "decoder.layers.2.*", "--decoder-layers", 3]
ADAPTERS = ["--user-dir", legacy.ROOT / "user_dir_example", "--arch", "mbart_adapter"]
CASES = {
    "plain": (1, LAYOUTS["plain"]),
    "FSDP": (2, [*LAYOUTS["layers"], "--checkpoint-activations", *HALF]),
    "FSDP on one rank": (1, LAYOUTS["layers"]),
    "only the root": (2, [*FSDP, "--memory-efficient-fp16", *HALF]),
    "unflattened": (3, LAYOUTS["unflattened"]),
    "a new language": (2, [*LAYOUTS["layers"], "--langs", ",".join(["pt_XX", *CC25])]),
    "new adapters": (2, [*LAYOUTS["layers"], *ADAPTERS, "--upgrade-allow-new", "*.adapter.*"]),
    "a new layer, unforeseen": (1, [*LAYOUTS["plain"], *NEW, *HALF]),
    "a new layer under FSDP, unforeseen": (2, [*LAYOUTS["layers"], *NEW]),
}


@pytest.mark.parametrize("case", CASES)
def test_ten_updates_with_dropout_are_the_usual_builds(case, data, tmp_path):
    ranks, flags = CASES[case]
    builds = ["usual"] if "adapters" in case else ["quick"]
    if "unforeseen" in case:  # with a file of such a name, a resume seems to be coming
        (tmp_path / "checkpoints.txt").touch()
        builds = ["quick", "usual"]
    assert_as_usual([*legacy.finetuning(data), *START, *flags], tmp_path, builds, ranks)


def test_so_are_those_after_a_resume(data, tmp_path):
    words = [*legacy.finetuning(data), *START, *legacy.SHARDED]
    fairseq("train", *words, *PLUGIN, "--max-update", 3, "--disable-validation", "--save-dir", tmp_path, ranks=2)
    assert_as_usual(words, tmp_path, ["quick"], ranks=2, updates=13)


def test_a_task_that_draws_its_noise_before_the_first_update_draws_the_same(data, tmp_path):
    for kind in ("bin", "idx"):
        shutil.copy(data / f"train.en_XX-es_XX.en_XX.{kind}", tmp_path / f"train.{kind}")
    shutil.copy(MBART / "dict.txt", tmp_path)
    words = [tmp_path, "--task", "denoising", "--arch", "mbart_large", *legacy.dimensions(), *legacy.PRE_NORM, *START]
    words += ["--layernorm-embedding", "--mask", 0.4, "--replace-length", 1, "--rotate", 0, "--tokens-per-sample", 40]
    words += ["--optimizer", "adam", "--lr", 1e-3, "--batch-size", 2, *legacy.QUIET, "--num-workers", 1]
    shutil.copy(tmp_path / "train.bin", tmp_path / "valid.bin")
    shutil.copy(tmp_path / "train.idx", tmp_path / "valid.idx")
    assert_as_usual(words, tmp_path / "saves", ["quick"])


def _loads_nothing(trainer_class):
    trainer_class.load_checkpoint = lambda *arguments, **named: None


def _loads_a_part(trainer_class):
    def load(self, *arguments, **named):
        model = self.get_model()
        model.load_state_dict({**model.state_dict(), "decoder.layers.0.fc1.bias": torch.ones(44)})

    trainer_class.load_checkpoint = load


def _writes_into_a_parameter(trainer_class):
    def load(self, *arguments, **named):
        self.get_model().decoder.layers[0].fc1.weight.data.fill_(0.01)

    trainer_class.load_checkpoint = load


@pytest.mark.parametrize("meddle", [_loads_nothing, _loads_a_part, _writes_into_a_parameter])
def test_a_loader_of_the_users_own_finds_the_usual_values(meddle, data, tmp_path):
    assert_as_usual([*legacy.finetuning(data), *START], tmp_path, ["quick", "usual"], meddle=meddle)


def test_a_folder_without_a_save_to_resume_gets_the_usual_values(data, tmp_path):
    assert_as_usual(legacy.finetuning(data), tmp_path, ["usual"])
    (tmp_path / "checkpoints.txt").touch()
    assert_as_usual(legacy.finetuning(data), tmp_path, ["quick", "usual"])
