"""Trains in one process, with no chain, key or calibration."""

import os
import threading
from contextlib import closing

import structlog

from prime_common.environments import Grader
from prime_common.environments.tools.calling import describe_tools
from prime_common.environments.tools.environment import check_tool_names
from prime_common.errors import PrimeError
from prime_common.policy.families import read_positions
from prime_common.policy.loading.folder import read_config
from prime_common.runtime.files import own_folder
from prime_trainer.base_model import fetch_base_model
from prime_trainer.daemon import Ending, Trainer
from prime_trainer.job import Job
from prime_trainer.learning.ranks import Ranks, choose_device
from prime_trainer.planning.advice import length_warnings
from prime_trainer.records.metrics import open_metrics
from prime_trainer.supply.local import LocalSupply
from prime_trainer.supply.local_folder import LocalFolder

log = structlog.get_logger()


def train_locally(job: Job, stop: threading.Event) -> Ending | None:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise PrimeError("A local run is one process. Start it without torchrun.")
    with Grader(job.rewards) as grader, own_folder(job.run.dir / "trainer"):
        grader.check_ready(() if job.data.sidecars else job.dataset.task_types)
        job.try_rewards()
        if job.tools:  # before a fault in them could set the last run aside
            check_tool_names(job.dataset.tool_names, describe_tools(job.tools))
        folder = LocalFolder(job)
        fetch_base_model(job)
        _warn_of_length(job)
        ranks = Ranks(choose_device(job.settings.device))
        with closing(open_metrics(job)) as metrics:
            return Trainer(job, ranks, LocalSupply(job, folder, grader, str(ranks.device), stop), metrics, stop).run()


def _warn_of_length(job: Job) -> None:
    run = job.run
    reply = job.episode_limits.tokens if job.data.has_episodes else run.max_tokens
    for warning in length_warnings(read_positions(read_config(run.base_model_path)), run.max_prompt_tokens + reply):
        log.warning("the run's limits are too long for the model", advice=warning)
