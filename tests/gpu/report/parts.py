"""What the report measures. Each part records a finding as soon as it has it."""

import gc
import json
import platform
import shutil
import subprocess
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import torch
import transformers

from prime_common.engines import choose_engine
from prime_common.policy import Policy, check_reference, choose_devices, generate, make_reference
from prime_common.policy.hardware.sizes import GIB, KEPT_FREE_BYTES, Shape
from prime_common.policy.noise import add_noise, fuses_exactly
from prime_common.policy.verifying.control import measure_rounding
from prime_common.policy.verifying.replaying import replay_group
from prime_common.protocol.group import Completion, Sampling
from prime_common.protocol.judging import apply_limits, summarise
from prime_common.protocol.relative import SHIPPED_LIMITS, fraud_limits, reject_limits
from prime_common.runtime.run import RunSettings
from prime_trainer.learning.learner import Learner
from prime_trainer.learning.ranks import Ranks
from prime_trainer.planning.memory import step_memory
from prime_trainer.settings import TrainerSettings
from tests.support.batches import longest_groups
from tests.support.shapes import CONFIGS

_REAL = CONFIGS["deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"]
_TINY = _REAL | {"num_hidden_layers": 2, "hidden_size": 192, "intermediate_size": 256, "vocab_size": 512}
_TEMPERATURE = 0.8
_LOGIT_SPREAD = 4  # a random head's logits are nearly equal, and a trained one's are not


class Setting:
    """The device and the sizes."""

    def __init__(self, device_class, folder):
        self.on_gpu, self.folder, self.model = device_class == "cuda", folder, folder / "model"
        self.gpus, self.device = ([0], "cuda:0") if self.on_gpu else ([], "cpu")
        self.config = _REAL if self.on_gpu else _TINY
        self.group_size, self.prompt_tokens, self.max_tokens = (16, 128, 256) if self.on_gpu else (8, 16, 40)

    def samplings(self, rows, max_tokens=None):
        """With no stop token, so that every completion has its full length."""
        shape = (rows // self.group_size, self.prompt_tokens)
        prompts = torch.randint(self.config["vocab_size"], shape, generator=torch.Generator().manual_seed(0))
        terms = {"group_size": self.group_size, "temperature": _TEMPERATURE, "stop_tokens": ()}
        terms["max_tokens"] = max_tokens or self.max_tokens
        return [Sampling(prompt_tokens=tuple(p), seed=f"0x{n:064x}", **terms) for n, p in enumerate(prompts.tolist())]

    def timed(self, work):
        """Its result and its seconds, with all that it queued on the GPU."""
        wait = torch.cuda.synchronize if self.on_gpu else lambda: None
        wait()
        began, result = time.perf_counter(), work()
        wait()
        return result, time.perf_counter() - began

    def save_model(self, config, folder):
        torch.manual_seed(0)
        with torch.device(self.device):
            settings = transformers.AutoConfig.for_model(**config)
            model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
        model.lm_head.weight.data.normal_(std=_LOGIT_SPREAD / config["hidden_size"] ** 0.5)
        model.save_pretrained(folder)


def describe_machine(setting, record):
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in ("torch", "transformers", "triton", "vllm"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    record(versions=versions)
    choose_devices(setting.gpus)  # says why a GPU cannot be used
    if setting.on_gpu:
        card = torch.cuda.get_device_properties(0)
        record(gpu=card.name, gpus=torch.cuda.device_count(), memory_gib=card.total_memory / GIB)
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            record(driver=subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0])
    setting.save_model(setting.config, setting.model)
    record(model=setting.config, parameters=Shape.from_config(setting.config).parameters)


def run_tests(setting, record):
    if find_spec("pytest") is None:
        return record(status="skipped", reason="pytest is not installed")
    import pytest

    outcomes, failures = {}, {}

    class Recorder:
        def pytest_runtest_logreport(self, report):
            if report.when == "call" or not report.passed:
                outcomes[name := report.nodeid.partition("::")[2]] = report.outcome
                failures.update({name: report.longreprtext[-1500:]} if report.failed else {})
                record(counts=Counter(outcomes.values()), outcomes=outcomes, failures=failures)

    options = ["--noconftest", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={setting.folder / 'tests'}"]
    if code := pytest.main([*options, "tests/gpu"], [Recorder()]):
        raise RuntimeError(f"pytest ended with {code!r}")
    return None


def measure_engine(name, setting, record):
    if name == "vllm" and not (setting.on_gpu and find_spec("vllm")):
        return record(status="skipped", reason="needs vLLM and a GPU")
    options = {"max_sequence_tokens": setting.prompt_tokens + setting.max_tokens, "precision": "bfloat16"}
    prompt = setting.samplings(setting.group_size)[0].prompt_tokens
    reference = make_reference(Policy(setting.model, [setting.device], torch.float32), prompt)
    gc.collect()
    torch.cuda.empty_cache()
    with closing(choose_engine(name, setting.gpus, **options)) as engine:
        record(load_seconds=setting.timed(lambda: engine.load(setting.model))[1])
        rows = engine.batch_rows
        engine.generate(setting.samplings(rows, max_tokens=4))  # compiles kernels
        samplings, tokens = setting.samplings(rows), rows * setting.max_tokens
        groups, seconds = setting.timed(lambda: engine.generate(samplings))
        record(rows=rows, prompt_tokens=setting.prompt_tokens, tokens=tokens, tokens_per_second=tokens / seconds)
        work = [[(each.tokens, [proof.hex() for proof in each.proofs]) for each in group] for group in groups]
        (setting.folder / f"{name}-work.json").write_text(json.dumps({"seconds": seconds, "groups": work}))
        if name == "torch":
            _measure_overheads(setting, engine.policy, samplings, record)
        record(reload_seconds=setting.timed(lambda: engine.load(setting.model))[1])
        check_reference(reference, engine.generate)
        record(reference_check="passed")
    return None


def _measure_overheads(setting, policy, samplings, record):
    """Each share is of the time with both noise and proofs. The ways take turns, and each one's best time counts."""
    ways = {"whole": {}, "no_proofs": {"proofs": False}, "no_noise": {"greedy": True}}
    samplings = [sampling.model_copy(update={"max_tokens": setting.max_tokens // 2}) for sampling in samplings]
    times = {way: [] for way in ways}
    for _ in range(2):
        for way, options in ways.items():
            times[way].append(setting.timed(partial(generate, policy, samplings, **options))[1])
    whole, no_proofs, no_noise = map(min, times.values())
    record(overhead_seconds=times, proof_share=1 - no_proofs / whole, noise_share=1 - no_noise / whole)
    rows, calls = len(samplings) * setting.group_size, 50
    scores = torch.zeros(rows, policy.vocabulary_size, device=policy.device)
    keys = torch.arange(rows, device=policy.device)
    seconds = setting.timed(lambda: [add_noise(scores, keys) for _ in range(calls)])[1] / calls
    fused = setting.on_gpu and fuses_exactly(policy.vocabulary_size, policy.device)
    record(noise_is_fused=fused, noise_seconds_per_step=seconds, step_seconds=whole / samplings[0].max_tokens)


def measure_verification(setting, record):
    """Replays each engine's groups as a validator does, and judges them by the shipped limits for a CPU."""
    if not (paths := sorted(setting.folder.glob("*-work.json"))):
        raise RuntimeError("no engine left any work to verify")
    exact = Policy(setting.model, [setting.device], torch.float32)
    for path in paths:
        work, found = json.loads(path.read_text()), []
        samplings = setting.samplings(len(work["groups"]) * setting.group_size)
        for sampling, group in zip(samplings, work["groups"], strict=True):
            completions = [Completion(tokens=tuple(t), proofs=tuple(map(bytes.fromhex, p))) for t, p in group]
            replay = partial(replay_group, exact, sampling, dict(enumerate(completions)), keep_states=True)
            if not found:
                measure_rounding(exact, replay())  # warms up
            replayed, replay_seconds = setting.timed(replay)
            rounding, control_seconds = setting.timed(partial(measure_rounding, exact, replayed))
            found.append(
                (summarise(setting.prompt_tokens, replayed.replays), rounding, replay_seconds, control_seconds)
            )
            record(**{path.name.partition("-")[0]: _compare(found, work["seconds"] / len(samplings))})


def _compare(found, generation_seconds):
    honest, controls, replay_seconds, control_seconds = zip(*found, strict=True)
    pairs, outcomes = list(zip(honest, controls, strict=True)), Counter()
    for statistics, rounding in pairs:
        reject = reject_limits(SHIPPED_LIMITS.ratios, rounding)
        outcomes[apply_limits(statistics, reject, fraud_limits(reject, _TEMPERATURE), True).outcome.value] += 1
    errors = [statistics.mantissa_error_mean / rounding.mantissa_error_mean for statistics, rounding in pairs]
    return {
        "outcomes": outcomes,
        "state_error_over_control": {"least": min(errors), "mean": fmean(errors), "most": max(errors)},
        "gap_over_control": sum(each.gap_sum for each in honest) / sum(each.gap_expected for each in controls),
        "replay_over_generation": fmean(replay_seconds) / generation_seconds,
        "control_over_generation": fmean(control_seconds) / generation_seconds,
        "groups": [{"statistics": dict(statistics), "control": dict(rounding)} for statistics, rounding in pairs],
    }


def measure_training(setting, record):
    """One step of two full rows, with one-gpu.toml's row and the default recipe. A small GPU gets fewer layers."""
    prompt_tokens, max_tokens = (1024, 3840) if setting.on_gpu else (16, 60)
    run = RunSettings(
        model="random", groups_per_step=1, group_size=8, max_prompt_tokens=prompt_tokens, max_tokens=max_tokens
    )
    settings = TrainerSettings(row_tokens=prompt_tokens + 4 * max_tokens, optimizer_steps=1)
    device, shape, folder = torch.device(setting.device), Shape.from_config(setting.config), setting.model

    def plan():
        """Unlike the trainer's, this process gives its freed memory back."""
        step = step_memory(shape, run, settings, 1, device.type)
        return step if setting.on_gpu else step._replace(runtime=step.runtime - KEPT_FREE_BYTES)

    if setting.on_gpu:
        free, total = torch.cuda.mem_get_info()
        while plan().total > 0.9 * free and shape.layers > 1:
            shape, folder = replace(shape, layers=shape.layers - 1), setting.folder / "fewer-layers"
        if folder != setting.model:
            setting.save_model(setting.config | {"num_hidden_layers": shape.layers}, folder)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        record(in_use_before_gib=(total - free) / GIB)  # this process's context, and any other process
    record(layers=shape.layers, row_tokens=settings.row_tokens, planned_gib=plan().total / GIB)
    learner, groups = (
        Learner(folder, settings, _TEMPERATURE, 0, Ranks(device)),
        longest_groups(run, shape.vocabulary_size),
    )
    metrics, seconds = setting.timed(lambda: learner.learn(groups))
    record(updates=metrics["updates"], tokens_per_second=metrics["tokens"] / seconds)
    if setting.on_gpu:
        tensors, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        outside = total - torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved()
        record(planned_tensors_gib=(plan().total - plan().runtime) / GIB, tensors_gib=tensors / GIB)
        record(reserved_gib=reserved / GIB, outside_allocator_gib=outside / GIB)
        peak = reserved + outside
    else:
        peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    record(peak_gib=peak / GIB, planned_over_peak=plan().total / peak)


PARTS = {
    "machine": describe_machine,
    "tests": run_tests,
    "torch": partial(measure_engine, "torch"),
    "vllm": partial(measure_engine, "vllm"),
    "verification": measure_verification,
    "training": measure_training,
}
