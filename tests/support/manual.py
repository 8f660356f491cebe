"""A folder with every file that the manual's examples name, made from the tests' tiny models."""

import shutil
import subprocess
import sys
import tarfile

import torch

from support import legacy, made_up
from support.commands import tool
from support.legacy import DATA, MBART, ROOT, ZOO

_PROGRAM = 'from fairseq import checkpoint_utils\ncheckpoint_utils.load_model_ensemble_and_task(["hubert_base.pt"])\n'


def _archive(path, files):
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, source in files.items():
            archive.add(source, name)


def _as_contentvec(content):
    content["model"]["layer_proj.weight"] = torch.ones(8, 32)
    content["cfg"]["model"]["_name"], content["cfg"]["task"]["_name"] = "contentvec", "contentvec_pretraining"


def _save_of_a_run(path, number):
    def change(content):
        content["optimizer_history"][-1]["num_updates"] = 1000 * number
        content["extra_state"].update(val_loss=1 / number, best=1 / number)

    made_up.edited(path, "mbart_like", change)


def furnish(folder):
    copies = {"model.pt": MBART / "model.pt", "dict.txt": MBART / "dict.txt"}
    _archive(folder / "mbart.cc25.v2.tar.gz", {f"mbart.cc25.v2/{name}": file for name, file in copies.items()})
    _archive(folder / "wmt19.tar.gz", {f"en-de/model{number}.pt": MBART / "model.pt" for number in (1, 2)})
    copies.update({f"train.spm.{code}": MBART / "text" / f"valid.en_XX-es_XX.{code}" for code in ("en_XX", "es_XX")})
    subprocess.run([sys.executable, ROOT / "recipes" / "tiny_inputs.py", folder], check=True)
    copies.update({"words.txt": folder / "raw" / "words.txt", "speech.wav": folder / "speech" / "0.wav"})
    for name, source in {**copies, "hubert_base.pt": ZOO / "hubert_2021" / "model.pt"}.items():
        shutil.copy(source, folder / name)
    folders = {"user_dir_example": ROOT / "user_dir_example", "speech": ZOO / "wav2vec2_ctc_0102"}
    sets = {"megatron": "megatron_2021", "opt": "opt/shards", "nllb": "nllb_moe"}
    for name, source in {**folders, **{name: DATA / "split" / source for name, source in sets.items()}}.items():
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("reference.pt"), dirs_exist_ok=True)
    tool("reshard", DATA / "stored_v1" / "run.pt", "-o", folder / "checkpoints/checkpoint_last.pt", "--world-size", 2)
    made_up.edited(folder / "contentvec.pt", folder / "hubert_base.pt", _as_contentvec)
    for number in (1, 2, 3):
        _save_of_a_run(folder / "run" / f"checkpoint{number}.pt", number)
    (folder / "their_program.py").write_text(_PROGRAM)
    (folder / "text.txt").write_text("w5 w3 w17\n")
    words = [made_up.write_dictionary(folder / "bigram" / "dict.txt", made_up.words(20)).parent, *made_up.TINY]
    words += ["--user-dir", legacy.ROOT / "user_dir_example", "--task", "language_modeling", "--arch", "bigram"]
    made_up.built([*words, "--width", 24, "--depth", 3, "--tie-scores"], folder / "bigram" / "model.pt")
    return folder
