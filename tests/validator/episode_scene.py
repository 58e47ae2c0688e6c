"""A run with real tools, and the checks that its orchestrator would send for each turn."""

from prime_common.environments import Grader
from prime_common.environments.episodes.opening import EnvironmentCode, open_environment
from prime_common.environments.episodes.play import Play
from prime_common.environments.pinning import pin_grading
from prime_common.policy import Policy, generate, prove
from prime_common.policy.loading.base_model import read_stop_tokens
from prime_common.protocol.episode import TurnOf
from prime_common.protocol.group import Sampling
from prime_common.protocol.payload import encode_payload
from prime_common.protocol.signing import hash_bytes
from prime_common.replayer import Replayer
from prime_common.shardcast import content_hash
from prime_validator.evidence.bundles import EvidenceStore
from prime_validator.verdicts import Checker
from tests.support.shardcast import Folders
from tests.validator.scene import Scene


class EpisodeScene(Scene):
    def __init__(self, folder, data, problem, **changes):
        super().__init__()
        self.folder, self.policy, self.problem, self.code = folder, Policy(folder), problem, EnvironmentCode.read(data)
        rules = self.terms.rules.model_copy(update={"max_prompt_tokens": 512, "max_tokens": 16} | changes)
        facts = {"vocabulary_size": self.policy.vocabulary_size, "hidden_size": self.policy.hidden_size}
        model = rules.model.model_copy(
            update=facts | {"hash": content_hash(folder), "stop_tokens": read_stop_tokens(folder)}
        )
        grading, episodes = (
            pin_grading(self.code.rewards, (), tools=self.code.tools),
            data.episode_rules(rules.max_tokens),
        )
        rules = rules.model_copy(update={"model": model, "grading": grading, "episodes": episodes})
        self.terms = self.terms.model_copy(update={"rules": rules})

    def checker(self, evidence):
        parts = Folders(lambda *_: self.folder), Replayer(self.terms.rules, ["cpu"]), Grader(), EvidenceStore(evidence)
        return Checker(self.validator, self.terms, *parts, code=self.code)

    def play(self, sample, seed=0, target_tokens=None):
        """`sample` takes a turn's number and its sampling. Gives the checks, and the operator's own scores."""
        rules, checks, name = self.terms.rules, [], hash_bytes(b"%d" % seed)
        stops = rules.model.stop_tokens
        with (
            open_environment(self.code, rules.episodes, self.folder, stops) as environment,
            Play(environment, rules.episode_limits, stops, self.problem, target_tokens) as play,
        ):
            play.begin(name, rules.group_size)
            while prefixes := play.prefixes:
                number = len(checks)
                sampling = Sampling(
                    prompt_tokens=play.group.prompt_tokens,
                    prefixes=prefixes,
                    episode=name,
                    group_size=len(prefixes),
                    temperature=rules.temperature,
                    max_tokens=rules.max_tokens,
                    stop_tokens=stops,
                    seed=hash_bytes(f"{name}/{number}".encode()),
                )
                group = sample(number, sampling)
                play.advance([completion.tokens for completion in group])
                turn = TurnOf(number=number) if play.prefixes else TurnOf(number=number, grades=True, group=play.group)
                check = self.check(payload=encode_payload(group), sampling=sampling, target_tokens=target_tokens)
                checks.append(check.model_copy(update={"turn": turn}))
            return checks, play.score()

    def forge_results(self, sampling, digits):
        """Samples as if the last digit that each row got from its tool were the next of `digits`."""
        prefixes = []
        for prefix in sampling.prefixes:
            forged = list(prefix)
            place = max(place for place, token in enumerate(prefix) if token in digits)
            forged[place] = digits[digits.index(prefix[place]) - 1]
            prefixes.append(tuple(forged))
        return generate(self.policy, [sampling.model_copy(update={"prefixes": tuple(prefixes)})])[0]

    def edit_token(self, sampling, digits):
        """Changes one digit in the whole turn, and makes true proofs for the result."""
        rows = [list(each.tokens) for each in generate(self.policy, [sampling])[0]]
        row, place = next((row, place) for row in rows for place, token in enumerate(row) if token in digits)
        row[place] = digits[digits.index(row[place]) - 1]
        return prove(self.policy, sampling.prompt_tokens, rows, sampling.prefixes)


def verdicts_on(checker, checks):
    """In the order of the checks. A validator's own fault stands in for its verdict."""
    answers = {check.receipt.submission_hash: answer for check, answer in checker.check_job(checks)}
    found = [answers[check.receipt.submission_hash] for check in checks]
    return [each if isinstance(each, Exception) else each.verdict.verdict for each in found]
