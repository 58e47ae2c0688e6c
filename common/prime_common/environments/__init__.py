"""Problems, prompts and rewards. Imports neither torch nor transformers."""

from prime_common.environments.data.problems import read_problems, summarize, write_problems
from prime_common.environments.data.source import Source
from prime_common.environments.dataset import Dataset, Draw
from prime_common.environments.grading import Grader, grade_file, penalize_lengths
from prime_common.environments.interface import Environment, Grade, GraderFault, Reply, RewardError
from prime_common.environments.prompter import Prompter
from prime_common.environments.settings import DataSettings

__all__ = [
    "DataSettings",
    "Dataset",
    "Draw",
    "Environment",
    "Grade",
    "Grader",
    "GraderFault",
    "Prompter",
    "Reply",
    "RewardError",
    "Source",
    "grade_file",
    "penalize_lengths",
    "read_problems",
    "summarize",
    "write_problems",
]
