"""The smallest runs that fairseq can train, for tests that need many. For worker processes."""

import torch

from support import made_up, training


def command(folder, *flags):
    """One layer a side. The key bias has no gradient but rounding noise, so the rate is kept small."""
    return made_up.translation(
        folder, "--encoder-layers", 1, "--decoder-layers", 1, "--dropout", 0, "--lr", 0.01, *flags, count=12
    )


def train(job, updates):
    """Each update has a batch of its own."""
    for _ in range(updates):
        tokens = torch.randint(4, 16, (3, 2, 5), generator=torch.Generator().manual_seed(job.trainer.get_num_updates()))
        inputs = {"src_tokens": tokens[0], "src_lengths": torch.tensor([5, 5]), "prev_output_tokens": tokens[1]}
        job.step({"net_input": inputs, "target": tokens[2], "ntokens": 10, "nsentences": 2})
    return job


def started(words, updates=0, restore=None, **details):
    job = training.Run(words, **details)
    if restore:
        job.trainer.load_checkpoint(str(restore))
    return train(job, updates)
