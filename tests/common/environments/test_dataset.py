import json
from collections import Counter
from pathlib import Path

import pytest

import prime_devnet
from prime_common.environments import Dataset, DataSettings, Prompter
from prime_common.errors import PrimeError
from prime_common.runtime.config import load_section
from tests.support.tiny import tiny_model  # noqa: F401

TASKS = Path(prime_devnet.__file__).parent / "tasks"


def save(path, prompts):
    path.write_text("".join(json.dumps({"question": prompt, "answer": 1}) + "\n" for prompt in prompts))
    return path


def prompt_of(problem):
    return problem.messages[-1].content


def draw_prompts(dataset, start, stop):
    return [prompt_of(dataset.draw(number).problem) for number in range(start, stop)]


@pytest.mark.parametrize(("name", "size"), [("arithmetic", 232), ("tiny", 300)])
def test_each_epoch_has_every_training_problem_once_and_no_held_out_one(name, size):
    dataset = Dataset(DataSettings(sources=[TASKS / f"{name}.jsonl"]), seed=0)
    count = dataset.training_count
    first, second = draw_prompts(dataset, 0, count), draw_prompts(dataset, count, 2 * count)
    assert (len(dataset.held_out), count, dataset.task_types) == (64, size - 64, {"brief_arithmetic"})
    assert len({*first, *map(prompt_of, dataset.held_out)}) == size
    assert first != second and sorted(first) == sorted(second)


def test_the_order_is_fixed_for_good():
    """A stored data position must mean the same after an upgrade."""
    dataset = Dataset(DataSettings(sources=[TASKS / "arithmetic.jsonl"], budgets=[8, 4]), seed=0)
    problem, target = dataset.draw(3)
    assert (prompt_of(problem), target) == ("What is 25 + 6?", 8)


def test_the_split_follows_the_seed_and_not_the_order_of_rows(tmp_path):
    prompts = [f"p{number}" for number in range(90)]
    forward, backward = (
        DataSettings(sources=[save(tmp_path / str(step), prompts[::step])], held_out=10) for step in (1, -1)
    )
    datasets = [Dataset(forward, 1), Dataset(backward, 1), Dataset(forward, 2)]
    held = [list(map(prompt_of, dataset.held_out)) for dataset in datasets]
    assert held[0] == held[1] != held[2]
    assert len({dataset.digest for dataset in [*datasets, Dataset(forward, 1)]}) == 3


def test_no_copy_of_a_held_out_prompt_is_trained_on(tmp_path):
    prompts = [f"what is {number}" for number in range(30)]
    sources = [save(tmp_path / "a", prompts * 2), save(tmp_path / "b", [f"What  IS {n}" for n in range(30)])]
    dataset = Dataset(DataSettings(sources=sources, held_out=8), seed=0)
    held = {prompt_of(problem).split()[-1] for problem in dataset.held_out}
    trained = {prompt.split()[-1] for prompt in draw_prompts(dataset, 0, 200)}
    assert (len(held), len(trained), held & trained, dataset.training_count) == (8, 22, set(), 66)


@pytest.mark.parametrize(("size", "held_out"), [(1, 0), (2, 1), (3, 1), (10, 3)])
def test_small_files_leave_problems_to_train_on(tmp_path, size, held_out):
    dataset = Dataset(DataSettings(sources=[save(tmp_path / "a", map(str, range(size)))]), seed=0)
    assert (len(dataset.held_out), len(set(draw_prompts(dataset, 0, 30)))) == (held_out, size - held_out)


def test_sources_mix_by_weight_and_budgets_evenly(tmp_path):
    sources = [
        {"path": save(tmp_path / name, [f"{name}{number}" for number in range(10)]), "weight": weight}
        for name, weight in [("a", 0.6), ("b", 0.3), ("c", 0.1)]
    ]
    dataset = Dataset(DataSettings(sources=sources, held_out=0, budgets=[10, 20]), seed=0)
    counts = Counter(draw_prompts(dataset, 0, 1000))
    assert counts == {f"{name}{n}": count for name, count in [("a", 60), ("b", 30), ("c", 10)] for n in range(10)}
    targets = Counter(dataset.draw(10**12 + number).target_tokens for number in range(1000))
    assert targets.keys() == {10, 20} and 430 < targets[10] < 570


def test_the_system_prompt_goes_only_where_there_is_none(tmp_path):
    settings = DataSettings(sources=[save(tmp_path / "a", "x"), TASKS / "arithmetic.jsonl"], system_prompt="Be kind.")
    dataset = Dataset(settings, seed=0)
    assert {dataset.draw(number).problem.messages[0].content for number in range(2)} == {"Be kind.", "Be brief."}


def test_the_data_section_loads(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text('[data]\nsources = ["a.csv", {dataset = "org/name", weight = 2, columns = {prompt = "q"}}]')
    first, second = load_section(config, "data", DataSettings).sources
    assert (first.path, second.dataset, second.weight) == (tmp_path / "a.csv", "org/name", 2)
    config.write_text('[data]\nsources = [{dataset = "org/name", path = "a.csv"}]')
    with pytest.raises(PrimeError, match="either `path` or `dataset`"):
        load_section(config, "data", DataSettings)


def test_long_prompts_are_passed_over_but_not_for_ever(tiny_model, tmp_path):  # noqa: F811
    (tmp_path / "p.csv").write_text(f"question,answer\nsay,1\n{'say ' * 200},2\n")
    dataset = Dataset(DataSettings(sources=[str(tmp_path / "p.csv")], held_out=0), 0)
    prompter = Prompter(tiny_model)
    short = [number for number in range(8) if "say say" not in dataset.draw(number).problem.messages[-1].content]
    assert len(short) == 4
    assert [dataset.first_fit(start, prompter, 100) for start in (0, *(number + 1 for number in short[:-1]))] == short
    with pytest.raises(PrimeError, match=r"2000 problems in a row have prompts of over 1 tokens\. Raise"):
        dataset.first_fit(0, prompter, 1)
