"""The offline tool's jobs. They import torch or fairseq only for a training command, a user's hook or DCP."""
