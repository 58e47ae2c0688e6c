import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from prime_common.stop_tokens import settle_stop_tokens

SPECIAL = ["<unk>", "<eos>", "<end>", "<user>", "<assistant>", "<observation>", "<close>", "<beyond>"]
TURNS = "{% for m in messages %}<{{ m.role }}> {{ m.content }}END{% endfor %}"
GLM_TURNS = TURNS.replace("END", "").replace("m.role", "m.role | replace('tool', 'observation')")


@pytest.mark.parametrize(
    ("template", "tokenizers_own", "expected"),
    [
        (TURNS.replace("END", "<eos>"), "<eos>", []),
        (TURNS.replace("END", "\n"), "<end>", ["<end>", "<user>"]),
        (TURNS.replace("END", " <end>\n"), "<eos>", ["<end>"]),  # as Gemma and Phi-3 end a turn
        (GLM_TURNS, "<eos>", ["<user>", "<observation>"]),
        (TURNS.replace("END", "<close><eos>"), "<eos>", []),  # the reply goes on to a token that stops it already
        ("{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}", "<beyond>", []),
        ("{{ raise_exception('one turn only') if messages[1:] }}", None, []),
    ],
)
def test_a_reply_ends_wherever_the_models_files_end_one(tmp_path, template, tokenizers_own, expected):
    tokenizer = Tokenizer(models.WordLevel({name: id for id, name in enumerate(SPECIAL)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    files = {
        "config.json": {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": len(SPECIAL) - 1},
        "generation_config.json": {"eos_token_id": 1},
        "tokenizer_config.json": {"chat_template": template, "eos_token": tokenizers_own, "unk_token": "<unk>"},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert [SPECIAL[token] for token in settle_stop_tokens(tmp_path)] == ["<eos>", *expected]
