"""Tensors as runs of bytes. Nothing here knows fairseq."""
