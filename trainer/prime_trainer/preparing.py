"""What must exist before a run can be opened: policy version 0 and the run's rules."""

import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import structlog

from prime_common.engines.vllm_models import check_vllm_model
from prime_common.environments import Prompter
from prime_common.errors import PrimeError
from prime_common.policy.loading.folder import read_config, read_weights
from prime_common.policy.mixture.shape import read_mixture
from prime_common.protocol.base import Hash
from prime_common.protocol.episode import EpisodeRules
from prime_common.protocol.judging import check_rules
from prime_common.protocol.rules import Grading, ModelFacts, Rules
from prime_common.protocol.signing import Key
from prime_common.runtime.files import own_folder, write_atomically
from prime_common.runtime.run import RunSettings
from prime_common.shardcast import Store, content_hash
from prime_common.stop_tokens import settle_stop_tokens
from prime_common.text import printable
from prime_trainer.base_model import choose_stop_tokens, fetch_base_model
from prime_trainer.evaluating.checking import require_replayable
from prime_trainer.job import Job
from prime_trainer.run_kinds import RunKind, refuse_other_kinds
from prime_trainer.supply.local_folder import set_local_run_aside
from prime_trainer.terms import changed_terms, choose_terms

log = structlog.get_logger()

_SPOKEN = {
    "rewards": "reward file",
    "plug_ins": "plug-in",
    "tools": "tool",
    "verifiers": "environment",
    "episodes": "[data.episodes] or template option",
}


def prepare_run(job: Job, key: Key) -> Rules:
    """Does only what is still to do, so it is safe to repeat and to interrupt."""
    run = job.run
    with own_folder(run.dir / "trainer"):
        refuse_other_kinds(run, RunKind.POOL, RunKind.LOCAL)
        job.try_rewards()
        set_local_run_aside(job)
        fetch_base_model(job)
        model = _describe_model(run)
        terms = choose_terms(run, bool(model.experts))
        rules = Rules(
            model=model,
            publisher=key.address,
            grading=_expected_grading(job),
            salt=_choose_salt(run, terms),
            episodes=_expected_episodes(job),
            **terms,
        )
        if rules.episodes and rules.calibration:
            raise PrimeError(
                f"{run.calibration} has only fixed limits, which were never measured on turns of episodes. "
                "Make it again with prime-validator calibrate, or leave out [run] calibration."
            )
        check_rules(rules)
        if "vllm" in rules.engines:
            # A run that has its rules goes on, with the workers that use torch.
            longest = None if run.rules_path.exists() else rules.max_sequence_tokens
            check_vllm_model(read_config(run.base_model_path), 'Remove "vllm" from [run] engines.', longest)
        if run.rules_path.exists():
            fixed = run.read_rules()
            changed = [name for name, value in rules if name != "grading" and value != getattr(fixed, name)]
            _refuse_changes(run, _changed_grading(job, fixed) + changed)
        else:
            from prime_common.policy.loading.conformance import check_conformance  # imports transformers

            error = check_conformance(run.base_model_path, run.dir / "trainer")
            log.info("the model computes as in transformers", error=f"{error:.1g}")
            if job.data.sidecars and job.data.episodes.replayed:
                require_replayable(job)
        if rules.episodes and not rules.episodes.replayed:
            log.warning("validators will take this run's responses and rewards on trust, since `replayed` is false")
        store = Store(run.store_path)
        if (newest := store.newest()) is None:
            store.publish(run.base_model_path, key)
        elif newest.signer() != key.address or (newest.version == 0 and newest.content_hash != rules.model.hash):
            raise PrimeError(f"{run.store_path} holds another model or wallet's versions. Choose a new [run] dir.")
        for code in filter(None, (job.rewards, job.tools)):
            store.put_document(code.encode())
        write_atomically(run.rules_path, rules.encode())
    return rules


def describe_stop_tokens(run: RunSettings, rules: Rules) -> str:
    prompter, kept = Prompter(run.base_model_path), rules.model.stop_tokens

    def spell(tokens: Iterable[int]) -> str:
        return ", ".join(f"{printable(prompter.spell(token))} ({token})" for token in tokens)

    lacking = spell(token for token in settle_stop_tokens(run.base_model_path) if token not in kept)
    remark = f" This run's rules lack {lacking}, at which a new run's would also end." if lacking else ""
    return f"Replies end at {spell(kept)}.{remark}"


def read_prepared_rules(job: Job, key: Key) -> Rules:
    """The rules, once it is certain that these settings and this wallet are theirs."""
    run, rules = job.run, job.rules
    if rules.publisher != key.address:
        raise PrimeError(f"The run's publisher is {rules.publisher}, not {key.address}. Pass the wallet of `prepare`.")
    _refuse_changes(run, changed_terms(run, rules))
    _refuse_changes(run, _changed_grading(job, rules))
    _refuse_changes(run, [] if _expected_episodes(job) == rules.episodes else ["episodes"])
    if content_hash(run.base_model_path) != rules.model.hash:
        raise PrimeError(f"{run.base_model_path} has changed. Delete it and run prime-trainer prepare again.")
    return rules


def _choose_salt(run: RunSettings, terms: dict[str, Any]) -> Hash | None:
    """Rules do not pin the problems, and two runs of a pool need two hashes. Release 0.1.0 cannot read a salt."""
    if run.rules_path.exists():
        return run.read_rules().salt
    return f"0x{secrets.token_hex(32)}" if "limits" in terms or run.pool_dir else None


def _expected_grading(job: Job) -> Grading | None:
    """Rules that were written before plug-ins were pinned stay as they are."""
    unpinned = job.run.rules_path.exists() and not (job.rules.grading or job.rewards or job.data.has_episodes)
    return None if unpinned else job.grading


def _changed_grading(job: Job, rules: Rules) -> list[str]:
    expected, pinned = (each or Grading(plug_ins={}) for each in (_expected_grading(job), rules.grading))
    return [name for name, value in expected if value != getattr(pinned, name)]


def _expected_episodes(job: Job) -> EpisodeRules | None:
    return job.episode_rules if job.data.has_episodes else None


def _refuse_changes(run: RunSettings, names: list[str]) -> None:
    if names := [_SPOKEN.get(name, name) for name in names]:
        raise PrimeError(
            f"{run.rules_path} has another {', '.join(names)}, and a run's rules never change. "
            "Restore the settings, or choose a new [run] dir for a new run."
        )


def _describe_model(run: RunSettings) -> ModelFacts:
    name, folder = run.model, run.base_model_path
    config = read_config(folder)
    if missing := [field for field in ("vocab_size", "hidden_size") if type(config.get(field)) is not int]:
        raise PrimeError(f"{folder / 'config.json'} gives no {missing[0]}. Fetch the model again.")
    return ModelFacts(
        # The rules are public, and a local path is not.
        name=Path(name).name if name.startswith(("/", "~", ".")) else name,
        hash=content_hash(folder),
        parameters=sum(weight.numel() for _, weight in read_weights(folder, drafts=True)),
        vocabulary_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        stop_tokens=choose_stop_tokens(run, folder),
        experts=mixture.facts if (mixture := read_mixture(config)) else None,
    )
