"""Loading into a live torch model. Nothing here imports fairseq."""
