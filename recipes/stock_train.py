#!/usr/bin/env python
"""fairseq-train with its own loader. It gets only the patches without which FSDP can't start here, on CPUs."""

import importlib
import os

# Before fairseq, so that the plugin stays off.
import fairseq_ckpt_upgrade  # noqa: F401

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
train = importlib.import_module("fairseq_cli.train")
for part in ("fairseq_fixes", "cpu", "fairscale_fixes"):
    importlib.import_module(f"fairseq_ckpt_upgrade.plugin.compat.{part}").apply()
train.cli_main()
