"""A `--user-dir` of your own: import the plugin, then register your models, families and hooks.

    fairseq-train DATA --user-dir user_dir_example --arch mbart_adapter --finetune-from-model model.pt \\
        --upgrade-allow-new '*.adapter.*' ...
"""

import fairseq_ckpt_upgrade  # noqa: F401  (importing it is what installs the plugin)

from . import adapter, bigram, family, hooks  # noqa: F401
