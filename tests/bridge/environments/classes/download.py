"""Downloads its data when it starts, unless that is cached."""

from pathlib import Path
from urllib.request import urlretrieve

import verifiers as vf
from datasets import Dataset


def load_environment(url):
    cached = Path.home() / "rows.jsonl"
    if not cached.exists():
        urlretrieve(url, cached)
    dataset = Dataset.from_json(str(cached))
    return vf.SingleTurnEnv(dataset=dataset, rubric=vf.Rubric(funcs=[lambda answer: float(answer)]))
