"""The shortcuts that the tests' processes take change no result."""

from support import legacy
from support.processes import run


def _settings_both_ways(commands):
    from fairseq import options
    from fairseq.dataclass import utils
    from omegaconf import OmegaConf
    from support import quick_settings

    def described():
        parsed = (options.parse_args_and_arch(options.get_training_parser(), list(map(str, c))) for c in commands)
        return [repr(OmegaConf.to_container(utils.convert_namespace_to_omegaconf(each))) for each in parsed]

    quick = described()
    vars(utils).update(quick_settings.STOCK)
    return quick, described()


def test_quick_settings_are_those_that_hydra_composes():
    commands = [legacy.command(name) for name in ("transformer_062_postnorm_nag", "transformer_lm_080", "roberta_080")]
    commands.append([*legacy.finetuning(legacy.MBART), *legacy.SHARDED, "--fp16", "--bpe", "gpt2"])
    quick, composed = run(_settings_both_ways, commands)
    assert quick == composed
