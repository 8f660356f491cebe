"""What fairseq-hydra-train makes of its overrides."""

from pathlib import Path

import fairseq
from fairseq.dataclass import initialize
from hydra.core.global_hydra import GlobalHydra
from hydra.experimental import compose, initialize_config_dir
from omegaconf import OmegaConf

TINY = ["common.cpu=true", "distributed_training.distributed_world_size=1", "dataset.batch_size=1"]


def composed(data, overrides):
    """By hydra itself, with no YAML file of the user's."""
    GlobalHydra.instance().clear()
    chosen = {override.partition("=")[0] for override in overrides}
    usual = [each for each in ("optimizer=adam", "lr_scheduler=fixed", *TINY) if each.partition("=")[0] not in chosen]
    with initialize_config_dir(str(Path(fairseq.__file__).parent / "config")):
        cfg = compose("config", [*overrides, *usual, f"task.data={data}"])
    initialize.add_defaults(cfg)
    cfg = OmegaConf.create(OmegaConf.to_container(cfg, resolve=True, enum_to_str=True))
    OmegaConf.set_struct(cfg, True)
    return cfg
