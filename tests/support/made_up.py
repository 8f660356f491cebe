"""Narrow models with a published family's rows: an old release's file, given another embedding and other settings."""

import io
import shutil

import torch

from support import legacy, training
from support.processes import run

EMBEDDINGS = ("embed_tokens.weight", "output_projection.weight", "lm_head.weight", "lm_head.bias")


def languages(family):
    return (legacy.DATA / "langs" / f"{family}.txt").read_text().split()


def words(count, start=()):
    return [*start, *(f"w{n}" for n in range(len(start), count))]


def splitter():
    """A SentencePiece model for the letters a to d."""
    import sentencepiece  # the GPU check has this module, and not that package

    lines, made = iter(["a bad cab", "dab a cad"]), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=made, vocab_size=9, minloglevel=2)
    return sentencepiece.SentencePieceProcessor(model_proto=made.getvalue())


def write_dictionary(path, symbols):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{symbol} 1\n" for symbol in symbols), encoding="utf-8")
    return path


def numbered(folder, base, rows, drop=("langs",), **settings):
    """Alone in its folder. Every value in row n is n."""
    content = training.read(legacy.model(base))
    del content["last_optimizer_state"]
    tables = {}
    for name, tensor in content["model"].items():
        if name.endswith(EMBEDDINGS):
            values = torch.arange(float(rows)).view(-1, *[1] * (tensor.dim() - 1)).expand(-1, *tensor.shape[1:])
            content["model"][name] = tables.setdefault(tensor.data_ptr(), values.contiguous())
    for key in drop:
        vars(content["args"]).pop(key, None)
    vars(content["args"]).update(settings)
    folder.mkdir(exist_ok=True)
    torch.save(content, folder / "model.pt")
    return folder / "model.pt"


def origins(result):
    """The file's row that each symbol got, the same in every matrix."""
    columns = [t.view(len(t), -1)[:, 0] for name, t in result["weights"].items() if name.endswith(EMBEDDINGS)]
    assert len(columns) == 3
    assert all(torch.equal(column, columns[0]) for column in columns)
    return dict(zip(result["symbols"], columns[0].tolist()))


def edited(path, base, change):
    content = training.read(legacy.model(base) if isinstance(base, str) else base)
    change(content)
    path.parent.mkdir(exist_ok=True)
    torch.save(content, path)
    return path


def words_of(path):
    return [line.rpartition(" ")[0] for line in path.read_text(encoding="utf-8").splitlines()]


def copied(folder, to):
    """A folder of test data, to be changed."""
    return shutil.copytree(folder, to, ignore=shutil.ignore_patterns("text", "*.npz", "*.json", "reference.pt"))


def _save_built(words, path, change):
    job = training.Run(words)
    for parameter in job.trainer.get_model().parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    if change:
        change(job)
    return job.save(path).weights()


def built(words, path, change=None):
    """The weights of the model that stock fairseq builds and saves for this command, none at its initial value."""
    return run(_save_built, words, path, change, patches="stock")


TINY = ["--optimizer", "adam", "--batch-size", 1, "--cpu", "--ddp-backend", "no_c10d"]


def translation(folder, *flags, count=44, arch="transformer"):
    """A tiny model's command, with its dictionaries in `folder`."""
    for code in ("de", "en", "fr"):
        if not (folder / f"dict.{code}.txt").exists():
            write_dictionary(folder / f"dict.{code}.txt", words(count))
    return [folder, "--arch", arch, "-s", "de", "-t", "en", *legacy.dimensions(16, 20, 2), *TINY, *flags]
