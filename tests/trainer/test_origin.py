import pytest
import torch
from safetensors.torch import save_file

from prime_common.errors import PrimeError
from prime_common.policy import read_weights
from prime_common.runtime.run import RunSettings
from prime_trainer.origin import Origin

NEW = {"model.embed_tokens.weight": torch.ones(3, 2).bfloat16(), "model.norm.weight": torch.ones(2).bfloat16()}


def stage(folder, weights, **also_stored):
    run = RunSettings(model="unused", dir=folder)
    run.base_model_path.mkdir()
    save_file(
        {name: 0 * weight for name, weight in NEW.items()} | also_stored, run.base_model_path / "model.safetensors"
    )
    Origin(run).stage(weights.items())
    return dict(read_weights(folder / "trainer/staging"))


def test_a_tied_head_is_written_only_where_the_files_hold_one(tmp_path_factory):
    head = {"lm_head.weight": NEW["model.embed_tokens.weight"]}
    torch.testing.assert_close(stage(tmp_path_factory.mktemp("run"), NEW | head), NEW)
    old = {"lm_head.weight": torch.zeros(3, 2).bfloat16()}
    torch.testing.assert_close(stage(tmp_path_factory.mktemp("run"), NEW | head, **old), NEW | head)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (NEW | {"experts.weight": torch.ones(2).bfloat16()}, r"no bf16 weight experts\.weight"),
        (NEW | {"model.norm.weight": torch.ones(9).bfloat16()}, r"model\.norm\.weight of shape \[9\]"),
        (dict(list(NEW.items())[:1]), r"model\.norm\.weight that the trainer does not"),
    ],
)
def test_weights_that_do_not_match_the_files_are_refused(tmp_path, weights, message):
    with pytest.raises(PrimeError, match=message):
        stage(tmp_path, weights)


def test_a_damaged_file_beside_the_staged_weights_is_not_published(tmp_path):
    stage(tmp_path, NEW)
    run = RunSettings(model="unused", dir=tmp_path)
    (run.base_model_path / "tokenizer.json").write_text("{}")
    (tmp_path / "trainer/staging/tokenizer.json").write_bytes(bytes(2))
    assert (Origin(run).stage(NEW.items()) / "tokenizer.json").read_text() == "{}"
