"""Money is SWARM, and tokens are text."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = sorted(ROOT.glob("*/prime_*/**/*.py"))
PROSE = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/prometheus/*.yml")]
_VERBS = "stakes?|staked|staking|burns?|burned|bonds?|bonded|funds?|funded|refunds?|withdraws?|withdrew|claims?|claimed"
MONEY_AS_TOKENS = re.compile(
    rf"\b(?:{_VERBS}|wallet holds|escrow has|faucet gives) (?:(?:the|its|your|some|\d[\d,.]*|\{{[^}}]*\}}) )?tokens\b"
    r"|\b(?:test|SWARM|ERC-20) tokens?\b|\btokens (?:are|were) (?:burned|staked|claimed|refunded)"
    r"|\btoken (?:balance|supply|amount)|prime_\w+_(?:earned|escrow|stake|shortfall|claimed)_tokens",
    re.IGNORECASE,
)


def is_amount(part):
    return isinstance(part, ast.FormattedValue) and ast.unparse(part.value).startswith("format_tokens(")


def bare_amounts(source):
    """The texts that show an amount and name no currency, or that call one something else."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.JoinedStr) and any(map(is_amount, node.values)):
            text = "".join(
                part.value if isinstance(part, ast.Constant) else "¤" if is_amount(part) else "{}"
                for part in node.values
            )
            if not re.search(r"\b(SWARM|ETH)\b|¤ \{\}", text) or re.search(r"¤ (tokens?|coins?)\b", text):
                yield text


def test_every_amount_in_a_message_names_its_currency():
    found = {str(path.relative_to(ROOT)): list(bare_amounts(path.read_bytes())) for path in SOURCES}
    assert len(found) > 100 and {path: texts for path, texts in found.items() if texts} == {}


def test_no_message_help_text_metric_or_page_calls_money_tokens():
    found = {str(path.relative_to(ROOT)): MONEY_AS_TOKENS.findall(path.read_text()) for path in SOURCES + PROSE}
    assert {path: words for path, words in found.items() if words} == {}


@pytest.mark.parametrize(
    ("source", "is_right"),
    [
        ('f"Claimed {format_tokens(pay)} SWARM for {count} tokens."', True),
        ('f"Claimed {format_tokens(pay)}."', False),
        ('f"It got {format_tokens(pay)} tokens, and 1 ETH."', False),
        ('"Get test tokens from the faucet."', False),
        ('f"The node staked {amount} tokens."', False),
    ],
)
def test_the_checks_tell_right_from_wrong(source, is_right):
    assert (not [*bare_amounts(source), *MONEY_AS_TOKENS.findall(source)]) == is_right
