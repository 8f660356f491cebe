"""The main job as a user starts it. Other tests fork from a warm process, whose hydra and omegaconf take shortcuts."""

import os
import sys

import pytest
from support import training
from support.commands import PLUGIN
from support.environments import succeed
from support.legacy import FSDP, finetuning, model

# Only what fairseq 0.12.2 needs to run on today's numpy and on CPUs. Its loader is its own.
_STOCK = """
import fairseq_ckpt_upgrade, fairseq_cli.train, fairseq.trainer
from fairseq_ckpt_upgrade.plugin.compat import cpu, fairseq_fixes
fairseq_fixes.apply(), cpu.apply()
assert not hasattr(fairseq.trainer.Trainer.load_checkpoint, "__wrapped__")
fairseq_cli.train.cli_main()
"""


def _losses(program, words, **environment):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "--no_python"]
    output = succeed(*launcher, *program, *words, PYTHONPATH=os.environ["PYTHONPATH"], **environment)
    return [float(loss) for loss in training.logged(output, "loss")]


@pytest.mark.slow
def test_the_main_job_gives_stocks_losses_in_cold_processes(data, tmp_path):
    words = [*finetuning(data), "--finetune-from-model", model("mbart_like"), "--max-update", 6, "--disable-validation"]
    stock = [*words, "--ddp-backend", "no_c10d", "--no-save"]
    theirs = _losses([sys.executable, "-c", _STOCK], stock, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
    main = [*FSDP, "--checkpoint-activations", "--no-reshard-after-forward", "--save-dir", tmp_path]
    ours = _losses(["fairseq-train"], [*words, *PLUGIN, *main])
    assert len(ours) == 6
    assert ours == pytest.approx(theirs, abs=2e-3)
