import json
import subprocess
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from prime_common.errors import PrimeError
from prime_common.shardcast.cli import app
from tests.support.shardcast import COMMAND, PUBLISHER, files_of, free_port, listening, relay_process
from tests.support.waiting import eventually


def prime(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


def test_a_model_with_tied_weights_in_many_files_arrives_and_loads(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    sizes = {"vocab_size": 2000, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True))
    model.bfloat16()
    (tmp_path / "wallet").write_text(PUBLISHER.secret.hex())
    port, metrics_port = free_port(), free_port()
    with (
        listening([*COMMAND, "serve", "--store", tmp_path / "origin", "--port", port], port) as origin,
        relay_process(tmp_path / "relay", origin.url, "--metrics-port", metrics_port) as relay,
    ):
        downloaded = []
        for version in range(2):
            model.lm_head.weight.data[::100] *= 1.01
            model.save_pretrained(tmp_path / "model", max_shard_size="100KB")
            result = prime(
                "publish", tmp_path / "model", "--store", tmp_path / "origin", "--wallet", tmp_path / "wallet"
            )
            assert f"version {version} as {PUBLISHER.address}" in result.stdout, result.stderr
            eventually(lambda wanted=version: wanted in httpx.get(f"{relay.url}/index.json").json()["versions"])
            options = ["--into", tmp_path / "cache", "--publisher", PUBLISHER.address.lower(), "--json"]
            fetched = json.loads(prime("fetch", "--from", relay.url, *options).stdout)
            assert fetched["version"] == version
            assert files_of(Path(fetched["path"])) == files_of(tmp_path / "model")
            downloaded.append(fetched["bytes_downloaded"])
        assert "prime_shardcast_newest_version 1.0" in httpx.get(f"http://127.0.0.1:{metrics_port}/metrics").text
    assert origin.returncode == relay.returncode == 0
    assert downloaded[1] < downloaded[0] / 50 and len(list(Path(fetched["path"]).glob("*.safetensors"))) > 1
    loaded = AutoModelForCausalLM.from_pretrained(fetched["path"])
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("url", "publisher", "message"),
    [
        ("127.0.0.1:80", PUBLISHER.address, "looks like http://HOST:PORT"),
        (None, PUBLISHER.secret.hex(), "takes an address"),
        (None, PUBLISHER.address, "has none yet"),
    ],
)
def test_a_fetch_that_cannot_work_says_why(origin, tmp_path, url, publisher, message):
    options = ["--into", str(tmp_path / "cache"), "--publisher", publisher, "--wait-seconds", "0"]
    with pytest.raises(PrimeError, match=message) as failure:
        CliRunner().invoke(app, ["fetch", "--from", url or origin.url, *options], catch_exceptions=False)
    assert PUBLISHER.secret.hex() not in str(failure.value)


def test_a_busy_port_is_one_line_without_a_traceback(origin, tmp_path):
    result = prime("serve", "--store", tmp_path / "other", "--port", origin.port)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "Choose another port" in result.stderr
