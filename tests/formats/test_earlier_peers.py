"""What this release sends in protocol version 1, a peer of release 0.1.0 can read.

`messages-0.1.0.json` lists the fields of every message of that release, and of the documents within them.
"""

import json
from pathlib import Path

import pytest

from prime_common.protocol import admin, calibration, group, limits, messages, reasons, rules, verdict, work
from prime_common.protocol.base import Count, added_field

RELEASE = json.loads(Path(__file__).with_name("messages-0.1.0.json").read_text())
CLASSES = {"Job": messages.ValidatorJob}  # readers ignore the name of a reply's class
for module in (admin, calibration, group, limits, messages, reasons, rules, verdict, work):
    CLASSES |= vars(module)
OF_MIXTURES = {reasons.Reason.BAD_ROUTES, reasons.Reason.ROUTE_MISMATCH}  # a dense run gives neither


def unreadable_fields(kind, old_fields):
    """Those that an old peer does not send though they are needed, or refuses though they are not used."""
    added = {name: field for name, field in kind.model_fields.items() if name not in old_fields}
    if kind.model_config["extra"] != "forbid":
        return [name for name, field in added.items() if field.is_required()]
    empty = kind.model_construct(**dict.fromkeys(old_fields)).model_dump(warnings=False)
    return [name for name, field in added.items() if field.is_required() or name in empty]


def test_a_field_added_to_a_document_stays_off_the_wire_until_it_is_used():
    faults = {name: unreadable_fields(CLASSES[name], fields) for name, fields in RELEASE["fields"].items()}
    assert {name: found for name, found in faults.items() if found} == {}, "declare them with added_field()"


def test_a_field_that_would_be_sent_as_null_is_found():
    class Later(group.ChatMessage):
        null: Count | None = None
        zero: Count = 0
        absent: Count | None = added_field()

    assert unreadable_fields(Later, RELEASE["fields"]["ChatMessage"]) == ["null", "zero"]


def test_no_field_is_gone():
    for name, fields in RELEASE["fields"].items():
        assert set(fields) <= set(CLASSES[name].model_fields), name


@pytest.mark.parametrize("name", RELEASE["values"])
def test_version_1_has_no_value_that_the_release_cannot_read(name):
    values = set(CLASSES[name]) - OF_MIXTURES
    assert values == set(RELEASE["values"][name]), "send a new value only in a later protocol version"


def test_the_release_cannot_read_the_rules_of_a_mixture():
    assert "experts" in set(rules.ModelFacts.model_fields) - set(RELEASE["fields"]["ModelFacts"])
    assert rules.ModelFacts.model_config["extra"] == "forbid"
