"""fairseq's patched loaders from several threads, and at any time in a process's life."""

import json
import os
import re
import sys
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fairseq import checkpoint_utils
from support import made_up, tiny_runs, training
from support.environments import succeed
from support.processes import run

pytestmark = pytest.mark.slow
MARKED, THREADS = "decoder.embed_tokens.weight", 8


def _words(folder):
    sizes = ["--encoder-layers", 0, "--decoder-layers", 0, "--share-all-embeddings"]
    return tiny_runs.command(folder, *sizes, "--store-ema", "--optimizer", "sgd")


def _with_few_settings(content):
    """omegaconf's time for each setting is most of a load's."""
    cfg = content["cfg"]
    sizes = {
        key: value for key, value in vars(cfg["model"]).items() if re.search("_name|arch|_dim|_layers$|share_all", key)
    }
    task = {key: cfg["task"][key] for key in ("_name", "data", "source_lang", "target_lang")}
    content["cfg"] = {"task": task, "model": Namespace(**sizes)}


def _save(folder):
    job = training.Run(_words(folder))
    for number in range(THREADS):
        job.trainer.get_model().decoder.embed_tokens.weight.data.fill_(number)
        job.trainer.ema.get_model().decoder.embed_tokens.weight.data.fill_(number)
        job.save(path := folder / f"{number}.pt")
        made_up.edited(path, path, _with_few_settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every learned value of N.pt is N, and so is every value of its average."""
    run(_save, folder := tmp_path_factory.mktemp("threads"), patches="stock")
    return folder


def _through_trainer(path, trainer):
    trainer.load_checkpoint(path)
    return trainer.get_model().state_dict()


def _as_component(path, trainer):
    checkpoint_utils.load_pretrained_component_from_model(trainer.get_model().decoder, path)
    return trainer.get_model().state_dict()


LOADERS = {
    "load_checkpoint_to_cpu": lambda path, _: checkpoint_utils.load_checkpoint_to_cpu(path)["model"],
    "load_model_ensemble_and_task": lambda path, _: checkpoint_utils.load_model_ensemble([path])[0][0].state_dict(),
    "load_ema_from_checkpoint": lambda path, _: checkpoint_utils.load_ema_from_checkpoint(path)["model"],
    "load_pretrained_component_from_model": _as_component,
    "Trainer.load_checkpoint": _through_trainer,
}


def _in_threads(folder, loader):
    """The values that each thread saw."""
    trainers = [
        training.Run(_words(folder)).trainer if "_from_m" in loader or "." in loader else None for _ in range(THREADS)
    ]
    together = threading.Barrier(THREADS)
    sys.setswitchinterval(2e-4)

    def work(number):
        seen = set()
        together.wait()
        for _ in range(100):
            weight = LOADERS[loader](str(folder / f"{number}.pt"), trainers[number])[MARKED]
            seen.update(weight.unique().tolist())
            weight.fill_(-1)
        return seen

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, range(THREADS)))


@pytest.mark.parametrize("loader", LOADERS)
def test_eight_threads_each_get_their_own_file_a_hundred_times(loader, folder):
    assert run(_in_threads, folder, loader) == [{number} for number in range(THREADS)]


_AT_ODD_TIMES = """
import atexit, json, os, sys, threading
import fairseq, fairseq_ckpt_upgrade
from fairseq import checkpoint_utils

def load(when):
    (model,), _ = checkpoint_utils.load_model_ensemble([sys.argv[1]], {"data": os.path.dirname(sys.argv[1])})
    whole = checkpoint_utils.load_checkpoint_to_cpu(sys.argv[1])["model"]["decoder.embed_tokens.weight"]
    values = {*model.decoder.embed_tokens.weight.unique().tolist(), *whole.unique().tolist()}
    print(json.dumps({when: list(values)}), flush=True)

def after_the_main_thread():
    threading.main_thread().join()
    load("after the main thread")

load("first")
from fairseq_ckpt_upgrade.plugin.compat.patching import one_at_a_time
inside, forked = threading.Event(), threading.Event()

def in_the_middle_of_a_load():
    with one_at_a_time():
        inside.set()
        forked.wait()

threading.Thread(target=in_the_middle_of_a_load).start()
inside.wait()
if os.fork() == 0:
    load("after a fork")
    os._exit(0)
forked.set()
os.wait()
threading.Thread(target=after_the_main_thread).start()
atexit.register(load, "at exit")
"""


def test_after_a_fork_after_the_main_thread_and_at_exit(folder, tmp_path):
    rows = 1 << 16  # enough for a read to be shared between threads

    def enlarge(content):
        table = torch.full((rows, 16), 3.0)
        content["model"].update({name: table for name, old in content["model"].items() if old.dim() == 2})
        del content["extra_state"]["ema"], content["last_optimizer_state"]

    for code in ("de", "en"):
        made_up.write_dictionary(tmp_path / f"dict.{code}.txt", made_up.words(rows - 4))
    path = made_up.edited(
        tmp_path / "large.pt", folder / "3.pt", lambda c: enlarge(c) or c["cfg"]["task"].update(data=str(tmp_path))
    )
    printed = succeed(sys.executable, "-c", _AT_ODD_TIMES, path, PYTHONPATH=os.environ["PYTHONPATH"])
    found = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert found == [{when: [3]} for when in ("first", "after a fork", "after the main thread", "at exit")]
