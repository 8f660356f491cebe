"""What each stored setting means, by its whole name."""

from .comparison import deciding
from .index import KEYS, setting_of
from .setting import COMPUTING, FRAMING, STRUCTURAL, TRAINING, Setting

__all__ = ["COMPUTING", "FRAMING", "KEYS", "STRUCTURAL", "TRAINING", "Setting", "deciding", "setting_of"]
