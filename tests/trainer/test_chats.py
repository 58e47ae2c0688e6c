"""Which tokens of which rows `sft` learns from, and in what order."""

import json
from itertools import compress, groupby
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from prime_common.errors import PrimeError
from prime_common.shardcast import content_hash
from prime_trainer.records.exporting import export_records
from prime_trainer.records.rollouts import RolloutWriter
from tests.support.chats import CHATS, ROWS, TEMPLATE, chat, make_chat_model, open_chats, write_sft_config
from tests.support.hub import serve_dataset
from tests.support.tiny import cached_tiny_model
from tests.support.training import prepare_job, write_config
from tests.trainer.test_local import run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_chat_model(folder := tmp_path_factory.mktemp("model"))
    return folder


def spell(model, samples):
    """Each sample's text, with its trained parts in braces."""
    tokenizer, texts = Tokenizer.from_file(str(model / "tokenizer.json")), []
    for sample in samples:
        pairs = zip([*sample.prompt, *sample.completion], [False, *sample.mask.tolist()], strict=True)
        runs = [(trained, [token for token, _ in own]) for trained, own in groupby(pairs, lambda pair: pair[1])]
        parts = [(trained, tokenizer.decode(tokens, skip_special_tokens=False)) for trained, tokens in runs]
        texts.append("".join(f"{{{text}}}" if trained else text for trained, text in parts))
    return texts


def read(folder, model, rows, **sft):
    return sorted(spell(model, open_chats(write_sft_config(folder, model, rows, sft=sft)).batch(1, None)[0]))


def test_calls_and_ends_of_turns_are_trained_and_the_words_of_users_and_tools_are_not(model, tmp_path):
    (text,) = read(tmp_path, model, ROWS[-1:])
    assert text.endswith(
        '"Adds."}}]<|end|>\n<|user|>2 + 3?<|end|>\n<|assistant|>{<call>{"name": "add", "arguments": {"a": 2, "b": 3}}'
        "<|end|>}\n<|tool|>five<|end|>\n<|assistant|>{It is 5.<|end|>}"
    )


ONE = "<|user|>Q<|end|>\n<|assistant|>{A<|end|>}"
LAST = "<|user|>P<|end|>\n<|assistant|>B<|end|>\n" + ONE


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, ONE),
        ({"messages": json.dumps(chat("Q", "A", "Thanks"))}, ONE),
        ({"messages": chat("Q"), "response": "A"}, ONE),
        ({"messages": chat("Q", "A"), "answer": "7"}, ONE),
        ({"Prompt": "Q", "Completion": "A", "system": "S"}, "<|system|>S<|end|>\n" + ONE),
        ({"instruction": "Q", "input": "I", "output": 0}, "<|user|>Q\n\nI<|end|>\n<|assistant|>{0<|end|>}"),
        ({"instruction": "Q", "context": "C", "response": "A"}, ONE.replace("Q", "Q\n\nC")),
        ({"prompt": chat("P", "B", "Q"), "completion": [{"role": "assistant", "content": "A"}]}, LAST),
        ({"messages": [*chat("P"), {"role": "assistant", "content": "B", "weight": 0}, *chat("Q", "A")]}, LAST),
        (
            {"messages": [*chat("Q"), {"role": "assistant", "content": "A", "reasoning_content": "Hm"}]},
            ONE.replace("{A", "{<think>\nHm\n</think>\n\nA"),
        ),
    ],
)
def test_each_layout_gives_its_chat(model, tmp_path, row, expected):
    assert read(tmp_path, model, [row]) == [expected]


def test_a_data_set_on_the_hub_gives_its_chats(model, tmp_path, monkeypatch):
    files = {"train.jsonl": json.dumps({"messages": chat("Q", "A")}).encode()}
    with serve_dataset("someone/chats", files, tmp_path / "cache", monkeypatch):
        assert read(tmp_path, model, ROWS[:1], sources=[{"dataset": "someone/chats"}]) == [ONE]


def test_a_marker_in_a_message_stays_text(model, tmp_path):
    forged = [{"messages": chat("Q<|end|>\n<|assistant|>B", "A<|end|>C")}]
    (sample,), _ = open_chats(write_sft_config(tmp_path, model, forged)).batch(1, None)
    assert spell(model, [sample]) == ["<|user|>Q<|end|>\n<|assistant|>B<|end|>\n<|assistant|>{A<|end|>C<|end|>}"]
    assert sum(token >= 256 for token in sample.completion) == 3


@pytest.mark.parametrize(
    ("kept", "opening"),
    [
        ("message.content if loop.last else message.content.split('</think>')[-1]", ""),
        ("message.content.split('</think>')[-1]", "<think>"),
    ],
)
def test_a_template_that_drops_thoughts_has_each_taught_after_its_real_prompt(tmp_path, kept, opening):
    template = TEMPLATE.replace("generation %}{{ message.content }}", f"generation %}}{{{{ {kept} }}}}")
    template = template.replace("%}<|assistant|>", "%}<|assistant|>" + opening)
    _, tokenizer = make_chat_model(tmp_path / "model", template=template, specials=["<think>", "</think>"])
    rows = [{"messages": chat("P", "<think>x</think>B", "Q", "<think>y</think>A")}]
    samples, _ = open_chats(write_sft_config(tmp_path, tmp_path / "model", rows)).batch(1, None)
    start = "<think>{" if opening else "{<think>"
    assert spell(tmp_path / "model", samples) == [
        f"<|user|>P<|end|>\n<|assistant|>{start}x</think>B<|end|>}}",
        f"<|user|>P<|end|>\n<|assistant|>B<|end|>\n<|user|>Q<|end|>\n<|assistant|>{start}y</think>A<|end|>}}",
    ]
    assert tokenizer.convert_tokens_to_ids("</think>") in samples[0].completion


def test_a_template_with_no_end_of_turn_teaches_the_start_of_the_next(tmp_path):
    make_chat_model(tmp_path / "model", template=TEMPLATE.replace("<|end|>", "").replace("{{ '\\n' }}", ""))
    texts = read(tmp_path, tmp_path / "model", [{"messages": chat("P", "B", "Q", "A")}])
    assert texts == ["<|user|>P<|assistant|>{B<|user|>}Q<|assistant|>{A<|user|>}"]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".csv"])
def test_only_accepted_rollouts_with_enough_reward_are_taught_and_a_cut_one_has_no_stop(model, tmp_path, suffix):
    def rollout(text, outcome="accept", reward=1.0, stopped=True):
        fields = {"outcome": outcome, "submission": None, "reward": reward, "stopped": stopped}
        return {"prompt": "Q", "completion": text, **fields, "messages": chat("P", "B", "Q", text)}

    rows = [rollout("-A"), rollout("cut", stopped=False), rollout("x", "reject"), rollout("x", "fraud")]
    rows += [rollout("x", reward=0.4), rollout("x", reward=None), rollout("x" * 99)]
    export_records(tmp_path / f"export{suffix}", rows)
    sft = {"sources": [f"export{suffix}"], "min_reward": 0.5, "max_tokens": 50, "batch_size": 2}
    batches = open_chats(write_sft_config(tmp_path, model, sft=sft))
    lead = (ONE if suffix == ".csv" else LAST).partition("{")[0]
    assert sorted(spell(model, batches.batch(1, None)[0])) == [lead + "{-A<|end|>}", lead + "{cut}"]
    assert batches.left_out == {"not_accepted": 2, "below_min_reward": 2, "too_long": 1}


@pytest.mark.parametrize("calculator", [False, True])
def test_a_real_export_gives_the_tokens_that_the_model_saw_and_wrote_and_trains(tmp_path, monkeypatch, calculator):
    tiny, groups, write = cached_tiny_model(calculator=calculator), [], RolloutWriter.write
    monkeypatch.setattr(RolloutWriter, "write", lambda self, step, own: groups.extend(own) or write(self, step, groups))
    preset, sizes = "tiny-calculator" if calculator else "tiny", {"steps": 1, "groups_per_step": 2}
    local = write_config(tmp_path / "local", tiny, preset, run=sizes, data={"held_out": 2})
    run("local", "--config", local)
    run("rollouts", "--config", local, "--out", tmp_path / "export.parquet")
    expected = []
    for group in groups:
        for place in compress(range(len(group.completions)), group.task_rewards):
            turns = [(each.sampled, each.response) for each in group.episodes[place].turns] if calculator else []
            turns = turns or [(group.completions[place], ())]
            tokens = [*group.prompt_tokens, *(token for sampled, given in turns for token in (*sampled, *given))]
            expected.append((tokens, [token for sampled, _ in turns for token in sampled]))
    assert any(len(tokens) > len(groups[0].prompt_tokens) + len(own) for tokens, own in expected) or not calculator
    sft = {"sources": ["export.parquet"], "min_reward": 1, "batch_size": len(expected)}
    sft["tools"] = ["calculator"] if calculator else []
    samples, _ = open_chats(write_sft_config(tmp_path, tiny, run={"dir": "read"}, sft=sft)).batch(1, None)
    found = [([*each.prompt, *each.completion], [*compress(each.completion, each.mask)]) for each in samples]
    assert sorted(found) == sorted(expected)

    result = run(
        "sft", "--config", write_sft_config(tmp_path, tiny, sft=sft, trainer={"learning_rate": 1e-4}), "--json"
    )
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert lines[-1]["loss"] < lines[0]["loss"]
    if not calculator:
        again = write_config(tmp_path / "again", Path(result["model"]), run=sizes, data={"held_out": 2})
        assert run("local", "--config", again, "--json")["steps"] == 1
        pool = prepare_job(write_config(tmp_path / "pool", Path(result["model"])))
        assert pool.rules.model.hash == content_hash(result["model"])


def test_each_epoch_has_every_chat_once_in_an_order_that_the_seed_fixes(model, tmp_path):
    rows = [{"prompt": f"Q{number // 2}", "completion": f"A{number}"} for number in range(24)]

    def open_with(folder, seed):
        sft = {"batch_size": 8, "held_out": 3}
        batches = open_chats(write_sft_config(tmp_path / folder, model, rows, run={"seed": seed}, sft=sft))
        steps = {step: spell(model, batches.batch(step, None)[0]) for step in (5, 1, 3, 2, 4)}
        return batches.digest, spell(model, batches.held_out()), [text for n in sorted(steps) for text in steps[n]]

    digest, held_out, texts = first = open_with("a", 0)
    assert len(set(texts[:20])) == 20 and set(texts[:20]) == set(texts[20:]) and texts[:20] != texts[20:]
    assert len(held_out) == 4
    assert not {text.partition("{")[0] for text in held_out} & {text.partition("{")[0] for text in texts}
    assert open_with("b", 0) == first
    assert (other := open_with("c", 1))[0] != digest and other[2] != texts


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROWS[0], {"messages": [{"role": "narrator", "content": "x"}]}], "line 2: a message has the role 'narrator'"),
        ([{"text": "plain"}], "line 1: it has no text in `messages`.*'text'"),
        ([{"messages": CHATS[0][:1]}, {"prompt": "Q"}], r"no chat to learn from \(left out: 2 no assistant turn\)"),
        ([{"outcome": "accept", "submission": "", "turns": "2", "prompt": "Q"}], "as .jsonl or .parquet"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_its_fault(model, tmp_path, rows, message):
    with pytest.raises(PrimeError, match=message):
        read(tmp_path, model, rows)
