"""`fairseq-ckpt-upgrade`."""

from .main import main as main
