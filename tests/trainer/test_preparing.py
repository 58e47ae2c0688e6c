import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

from prime_common.errors import PrimeError
from prime_common.policy import Policy, make_reference
from prime_common.policy.loading import model
from prime_common.policy.loading.base_model import read_stop_tokens
from prime_trainer import base_model
from prime_trainer.cli import app
from prime_trainer.cli.options import read_job
from prime_trainer.evaluating.sampling import Sampler
from prime_trainer.learning.reference import folder_reference
from tests.support.batches import ALONE
from tests.support.training import write_config


def prepare(config):
    arguments = ["prepare", "--config", str(config), "--wallet", str(config.with_name("wallet")), "--json"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return json.loads(result.stdout.splitlines()[-1])["stop_tokens"], result.stderr


@pytest.mark.parametrize("earlier", [False, True])
def test_a_new_run_stops_at_the_tokenizers_token_too_and_an_earlier_run_keeps_its_own(
    tiny_model, tmp_path, monkeypatch, earlier
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    config = write_config(tmp_path, folder)
    if earlier:
        with monkeypatch.context() as patch:
            patch.setattr(base_model, "settle_stop_tokens", read_stop_tokens)
            prepare(config)
    tokens, shown = prepare(config)
    assert tokens == ([0] if earlier else [0, 1])
    assert f"Replies end at <unk> (0){'. This run' if earlier else ', <end> (1).'}" in shown
    assert ("lack <end> (1)" in shown) == earlier
    job = read_job(config)
    for trained in (job.run.base_model_path, folder):
        sampling = Sampler(trained, ["cpu"], job).plan(job.dataset.draw(0).problem, None, "test", 1, 1)
        assert list(sampling.stop_tokens) == tokens


def test_a_model_that_computes_otherwise_in_transformers_gets_no_run(short_config, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "finish_logits", lambda _, logits: logits * 1.01)
    with pytest.raises(PrimeError, match="logits are not those of transformers"):
        prepare(short_config(tmp_path))
    assert not (tmp_path / "run/rules.json").exists() and not (tmp_path / "run/origin/versions").exists()


def test_the_ranks_make_the_reference_that_a_policy_does(tiny_model):
    prompt = tuple(range(2, 12))
    references = folder_reference(tiny_model, prompt, ALONE), make_reference(Policy(tiny_model), prompt)
    torch.testing.assert_close(*(torch.frombuffer(bytearray(r.hidden_state), dtype=torch.bfloat16) for r in references))
    for ours, theirs in zip(*(each.logits for each in references), strict=True):
        assert ours.below_best == pytest.approx(theirs.below_best, abs=0.011)
