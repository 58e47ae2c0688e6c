import shutil
import threading
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from prime_common.policy import generate, read_weights
from prime_common.policy.verifying.reference import check_reference
from prime_common.shardcast import Store
from prime_trainer.cli.options import read_job
from prime_trainer.learning.ranks import Ranks
from prime_trainer.supply.pool import PoolSupply
from prime_trainer.supply.publisher import Leader
from tests.support.training import PUBLISHER, Swarm, prepare_job


def begin_as_rank(rank, config):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{config.with_name('meeting')}", rank=rank, world_size=2)
    job, ranks = read_job(config), Ranks(torch.device("cpu"), rank, 2)
    for version in (0, 1):
        swarm = Swarm(job)
        supply = PoolSupply(job, ranks, Leader(PUBLISHER, swarm) if ranks.leads else None, threading.Event())
        supply.begin(0, lambda: pytest.fail("one rank loaded the whole model"))
        if ranks.leads:
            policy = swarm.policy(version)
            check_reference(swarm.policies[version].reference, partial(generate, policy))
            Store(job.run.store_path).publish(config.with_name("other"), PUBLISHER)  # a version that has no note
        ranks.meet()
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_ranks_that_evaluate_nothing_make_a_missing_reference_together(short_config, tiny_model, tmp_path):
    config = short_config(tmp_path, trainer={"eval_apart": True})
    prepare_job(config)
    other = shutil.copytree(tiny_model, tmp_path / "other")
    save_file({name: weight.flip(0) for name, weight in read_weights(tiny_model)}, other / "model.safetensors")
    torch.multiprocessing.spawn(begin_as_rank, (config,), nprocs=2)
