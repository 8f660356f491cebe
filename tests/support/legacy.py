"""The checkpoints that old releases wrote, with what those releases computed from them."""

import json
import shutil
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
NAMES = sorted(path.parent.name for path in DATA.glob("*/model.pt"))
MBART = DATA / "mbart_like"
ZOO = DATA / "zoo"
CC25 = (MBART / "langs.txt").read_text().split()

FSDP = ["--ddp-backend", "fully_sharded"]
LAYOUTS = {
    "plain": ["--ddp-backend", "no_c10d"],
    "root": FSDP,
    "layers": [*FSDP, "--min-params-to-wrap", "0"],
    "unflattened": [*FSDP, "--min-params-to-wrap", "0", "--not-fsdp-flatten-parameters"],
}
SHARDED = [*LAYOUTS["layers"], "--use-sharded-state"]
QUIET = ["--cpu", "--distributed-backend", "gloo", "--num-workers", "0", "--log-format", "json", "--log-interval", "1"]
NO_DROPOUT = ["--dropout", "0", "--attention-dropout", "0"]
PRE_NORM = ["--encoder-normalize-before", "--decoder-normalize-before"]


def dimensions(width=32, inner=44, heads=4, layers=2, positions=64):
    sizes = {"embed-dim": width, "ffn-embed-dim": inner, "attention-heads": heads, "layers": layers}
    flags = [
        word for side in ("encoder", "decoder") for key, size in sizes.items() for word in (f"--{side}-{key}", size)
    ]
    return [*flags, "--max-source-positions", positions, "--max-target-positions", positions]


def model(name):
    return DATA / name / "model.pt"


def lone_copy(name, folder):
    folder.mkdir(exist_ok=True)
    return Path(shutil.copy(model(name), folder))


def facts(name):
    return json.loads((DATA / name / "reference.json").read_text())


def arrays(name, file="reference"):
    return dict(np.load(DATA / name / f"{file}.npz"))


def command(name):
    """The file's own training command in today's spelling, in float32, without dropout or smoothing."""
    flags = " ".join(facts(name)["train_flags"].split()[1:]).replace("--max-sentences", "--batch-size")
    for gone in (" --min-lr 1e-09", " --fp16 --fp16-init-scale 128", " --label-smoothing 0.1"):
        flags = flags.replace(gone, "")
    extra = ["--decoder-normalize-before"] if name == "transformer_lm_080" else []
    if name.startswith("mbart"):
        extra = [*PRE_NORM, "--langs", ",".join(CC25), "--add-lang-token"]
    elif name.startswith("transformer_0"):
        extra = ["-s", "src", "-t", "tgt"]
    return [DATA / name, *flags.split(), *extra, *NO_DROPOUT, *QUIET]


def finetuning(data, languages=CC25, pairs="en_XX-zh_CN,zh_CN-en_XX,en_XX-es_XX,es_XX-en_XX", dictionary=None):
    """The main job's command for the tiny mBART, less its checkpoint, layout, dropout and precision."""
    return [
        data, "--arch", "mbart_large", *PRE_NORM, "--layernorm-embedding", *dimensions(),
        *multilingual_task(languages, pairs, dictionary or MBART / "dict.txt"),
        "--sampling-method", "temperature", "--sampling-temperature", "5",
        "--criterion", "label_smoothed_cross_entropy", "--label-smoothing", "0.2",
        "--optimizer", "adam", "--adam-eps", "1e-06", "--adam-betas", "(0.9, 0.98)",
        "--lr-scheduler", "inverse_sqrt", "--lr", "1e-3", "--warmup-updates", "4", "--max-tokens", "400",
        *NO_DROPOUT, *QUIET,
    ]  # fmt: skip


def multilingual_task(languages=CC25, pairs="en_XX-es_XX", dictionary=MBART / "dict.txt"):
    listed = ["--lang-dict", languages] if isinstance(languages, Path) else ["--langs", ",".join(languages)]
    return [
        "--task", "translation_multi_simple_epoch", "--encoder-langtok", "src", "--decoder-langtok", *listed,
        "--lang-pairs", pairs, "--source-dict", dictionary, "--target-dict", dictionary,
    ]  # fmt: skip


def logit_gap(logits, name, file="reference"):
    return np.abs(logits - arrays(name, file)["logits"])[arrays(name)["compare"]].max()
