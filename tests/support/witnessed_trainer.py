"""`prime-trainer`, whose leader also writes down the samples behind each outer step, in its `witness.jsonl`."""

import json
import os
import time
from pathlib import Path

from blake3 import blake3

from prime_trainer.cli import main
from prime_trainer.islands.island import Island

take, agree, taken = Island.take, Island.agree, []


def witnessed_take(island, batch):
    time.sleep(0.05)  # or the run would be over before a newcomer has imported torch
    taken.extend(blake3(repr((*each.prompt, *each.completion)).encode()).hexdigest(8) for each in take(island, batch))
    return take(island, batch)


def witnessed_agree(island, trainee, metrics):
    def write(**fields):
        if os.environ.get("RANK", "0") == "0":
            with Path(os.environ["PRIME_RUN_DIR"], "witness.jsonl").open("a") as file:
                file.write(json.dumps({"time": time.time(), "step": trainee.step, **fields}) + "\n")

    write(offered=taken)  # first, since a kill may come between the outer step and its record
    taken.clear()
    agreed = agree(island, trainee, metrics)
    write(agreed=agreed)
    return agreed


if __name__ == "__main__":
    Island.take, Island.agree = witnessed_take, witnessed_agree
    main()
