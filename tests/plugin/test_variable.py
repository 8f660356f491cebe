"""FAIRSEQ_CKPT_UPGRADE=1, for a program that nobody edits."""

import os
import sys

import pytest
from support.environments import call, succeed
from support.legacy import ZOO

# As RVC loads its HuBERT, in a child that the program starts.
_PROGRAM = """
import sys, torch
from fairseq import checkpoint_utils
(model,), _, _ = checkpoint_utils.load_model_ensemble_and_task([sys.argv[1] + "/model.pt"], suffix="")
stored = torch.load(sys.argv[1] + "/reference.pt")
features = model.eval().extract_features(source=stored["input.source"])[0]
print((features - stored["output.features"]).abs().max().item(), model.final_proj(features).dim())
"""
_PARENT = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"


@pytest.mark.slow
def test_an_unedited_program_fails_in_stock_and_works_with_the_variable(monkeypatch):
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", raising=False)
    words, path = [sys.executable, "-c", _PARENT, "-c", _PROGRAM, ZOO / "hubert_2021"], os.environ["PYTHONPATH"]
    assert "Weights only load failed" in call(*words, PYTHONPATH=path).stderr
    gap, dimensions = succeed(*words, PYTHONPATH=path, FAIRSEQ_CKPT_UPGRADE="1").split()[-2:]
    assert (float(gap) < 1e-4, dimensions) == (True, "3")


def test_the_variable_imports_nothing_into_other_programs():
    words = [sys.executable, "-c", "import json, sys; print(sorted(sys.modules))"]
    assert succeed(*words, FAIRSEQ_CKPT_UPGRADE="1") == succeed(*words)
