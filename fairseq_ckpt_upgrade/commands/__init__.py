"""`fairseq-ckpt-upgrade`, with one file for each command."""
