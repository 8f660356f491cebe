"""Real, fresh processes without the wait: they are forked from a server that has imported torch and fairseq."""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
# Or else each process compiles the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["support.warm"])
_SECONDS = 240


class Refused(Exception):
    """Every rank raised UpgradeError."""


def _prepare(patches):
    if patches == "plugin":
        import fairseq_ckpt_upgrade
    elif patches in ("stock", "cpu"):
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
        fairseq = sys.modules.pop("fairseq")  # or a test module that imports our package would install the plugin
        import fairseq_ckpt_upgrade  # noqa: F401

        sys.modules["fairseq"] = fairseq
    if patches == "cpu":  # stock loading and saving, with only what FSDP needs to run here at all
        from fairseq_ckpt_upgrade.plugin.compat import cpu, fairscale_fixes, fairseq_fixes

        for part in (fairseq_fixes, cpu, fairscale_fixes):
            part.apply()


def _main(call, rank, ranks, patches, folder, port, joins):
    gc.disable()  # it would copy every page that this process shares with the server
    multiprocessing.set_start_method(None, force=True)  # or a data loader would start another fork server
    with open(folder / f"log{rank}", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    del sys.modules["pytest"]  # fairscale behaves differently once it sees pytest
    if ranks > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(ranks))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    try:
        _prepare(patches)
        function, arguments, keywords = pickle.loads(call)
        sys.modules.pop("pytest", None)
        if ranks > 1 and joins:
            import torch.distributed as dist

            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
        outcome = "returned", function(*arguments, **keywords)
        if ranks > 1 and joins:
            dist.barrier()
    except SystemExit as stop:
        outcome = "exited", stop.code
    except BaseException as error:
        refused = any(base.__name__ == "UpgradeError" for base in type(error).__mro__)
        outcome = ("refused", str(error)) if refused else ("failed", traceback.format_exc())
    sys.stdout.flush()
    sys.stderr.flush()
    (folder / f"outcome{rank}").write_bytes(pickle.dumps(outcome))
    os._exit(outcome[0] == "failed")


def launch(function, arguments, keywords, ranks, patches, joins=True):
    """Each rank's outcome and output. A rank that fails or dies ends the others."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        folder, call = Path(name), pickle.dumps((function, arguments, keywords))
        processes = [
            _CONTEXT.Process(target=_main, args=(call, rank, ranks, patches, folder, port, joins))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + _SECONDS
        while (alive := [p for p in processes if p.is_alive()]) and not any(p.exitcode for p in processes):
            if not multiprocessing.connection.wait([p.sentinel for p in alive], deadline - time.monotonic()):
                break
        outcomes = []
        for rank, process in enumerate(processes):
            process.kill()
            process.join()
            outcomes.append(("killed", None))
            with contextlib.suppress(FileNotFoundError):
                outcomes[-1] = pickle.loads((folder / f"outcome{rank}").read_bytes())
        logs = [(folder / f"log{rank}").read_text(errors="replace") for rank in range(ranks)]
    failures = [text for kind, text in outcomes if kind == "failed"]
    assert not failures, failures[0]
    return outcomes, logs


def on_ranks(ranks, function, *arguments, patches="plugin", **keywords):
    """Each rank's result. `patches` is plugin, cpu or stock."""
    outcomes, logs = launch(function, arguments, keywords, ranks, patches)
    if all(kind == "refused" for kind, _ in outcomes):
        assert len({text for _, text in outcomes}) == 1
        raise Refused(outcomes[0][1])
    assert all(kind == "returned" for kind, _ in outcomes), (outcomes, logs[0][-3000:])
    return [value for _, value in outcomes]


def run(function, *arguments, ranks=1, **keywords):
    """Rank 0's result."""
    return on_ranks(ranks, function, *arguments, **keywords)[0]


def _each(function, cases):
    results = {}
    for key, arguments in cases.items():
        try:
            results[key] = function(*arguments)
        except Exception as error:
            raise AssertionError(f"in the case {key}") from error
    return results


def run_each(function, cases, **details):
    """Rank 0's results, by the keys of `cases`, whose values are arguments. One launch serves them all."""
    return run(_each, function, cases, **details)
