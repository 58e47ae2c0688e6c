"""Each loss against TRL's recorded numbers, and the learning rate against transformers' schedules."""

import pytest
import torch
import transformers

from prime_common.errors import PrimeError
from prime_common.policy import Policy, make_reference
from prime_common.runtime.config import load_section
from prime_trainer.learning.learner import Learner
from prime_trainer.settings import TrainerSettings
from tests.support import batches
from tests.support.batches import ALONE, CASES, make_groups


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    batches.make_model(path, "llama")
    return path


@pytest.mark.parametrize("row_tokens", [1, 16, 1000])
@pytest.mark.parametrize("case", CASES)
def test_a_loss_and_its_gradient_are_trls_however_the_rows_are_packed(folder, case, row_tokens):
    batches.assert_trls_numbers(folder, case, row_tokens, ALONE)


def test_two_ranks_give_trls_numbers_too(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(batches.assert_trls_numbers_as_rank, (folder, tmp_path / "meeting"), nprocs=2)


@pytest.mark.parametrize("decay", ["linear", "cosine"])
def test_the_rate_warms_up_and_then_decays_as_transformers_does_across_a_resume(folder, decay):
    schedule = {"learning_rate_decay": decay, "final_learning_rate_share": 0.1, "warmup_steps": 3}
    settings, rates = TrainerSettings(learning_rate=1e-3, kl_coefficient=0, **schedule), []
    for step in range(5):
        learner = Learner(folder, settings, 1, 0, ALONE, steps=5)
        learner.set_position(step, 2 * step)
        learner._optimizer.register_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"]))
        assert learner.learn(make_groups(2))["learning_rate"] == rates[-1]
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-3)
    if decay == "linear":
        theirs = transformers.get_polynomial_decay_schedule_with_warmup(optimizer, 3, 10, lr_end=1e-4)
    else:
        theirs = transformers.get_scheduler("cosine_with_min_lr", optimizer, 3, 10, {"min_lr_rate": 0.1})
    # Their warm-up starts at 0, and so wastes a step.
    assert rates == pytest.approx([1e-3 * theirs.lr_lambdas[0](step) for step in (1, 2, 3, *range(3, 10))])


def test_a_warm_up_as_long_as_the_run_leaves_nothing_to_decay(folder):
    settings = TrainerSettings(learning_rate=1e-3, learning_rate_decay="linear", warmup_steps=2)
    assert Learner(folder, settings, 1, 0, ALONE, steps=1).learn(make_groups(2))["learning_rate"] == 1e-3


@pytest.mark.parametrize(
    ("options", "missing"), [({"loss": "dr_grpo"}, "`max_tokens`"), ({"learning_rate_decay": "cosine"}, "`steps`")]
)
def test_a_learner_is_not_left_to_guess_the_size_of_the_run(folder, options, missing):
    with pytest.raises(ValueError, match=missing):
        Learner(folder, TrainerSettings(**options), 1, 0, ALONE)


def test_a_setting_that_is_given_wins_over_the_losss_own(tmp_path, monkeypatch):
    (tmp_path / "run.toml").write_text("[trainer]\nkl_coefficient = 0.04\n")
    monkeypatch.setenv("PRIME_TRAINER_LOSS", "dapo")
    settings = load_section(tmp_path / "run.toml", "trainer", TrainerSettings)
    assert (settings.kl_coefficient, settings.entropy_coefficient, settings.clip_range) == (0.04, 0, (0.8, 1.28))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('loss = "ppo"', "'grpo', 'dapo', 'dr_grpo', 'gspo' or 'cispo'"),
        ('loss = ["dapo"]', "'grpo', 'dapo'"),
        ('loss = "cispo"\nclip_epsilon_high = 5', "cap its ratio with `clip_delta`"),
        ('loss = "dapo"\nclip_delta = 1.25', "above the upper clip, which is 1.28"),
        ("final_learning_rate_share = 0.1", "needs a `learning_rate_decay`"),
    ],
)
def test_a_setting_that_would_not_do_what_it_says_is_refused(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(f"[trainer]\n{text}\n")
    with pytest.raises(PrimeError, match=message):
        load_section(tmp_path / "run.toml", "trainer", TrainerSettings)


def test_a_policy_takes_the_learners_weights_from_memory(folder):
    learner = Learner(folder, TrainerSettings(learning_rate=0.03, warmup_steps=0), 1, 0, ALONE)
    policy, prompt = Policy(folder), (5, 6, 7)
    learner.learn(make_groups())
    assert make_reference(policy, prompt) != learner.reference(prompt)
    policy.load_weights(learner.network.weights().items())
    assert make_reference(policy, prompt) == learner.reference(prompt)
