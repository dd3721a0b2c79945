"""Large integers in `output`: the engine rounds them, and the service restores the digits that the model wrote."""

import pytest

import translator
from translator import DigitsLost, OutputPath, with_digits

EDGE = 2**53
ODD = EDGE + 1  # which rounds to EDGE


def output(rules, kept, written, **more):
    schema = {"type": "object", "properties": {"id": rules, **more}}
    return with_digits({"id": kept}, written and {"id": written}, OutputPath.top(schema))["id"]


@pytest.mark.parametrize(
    ("rules", "written"),
    [
        ({"enum": [1, EDGE]}, ODD),
        ({"const": ODD}, EDGE),
        ({"maximum": EDGE}, ODD),
        ({"maximum": float(EDGE)}, ODD),
        ({"minimum": -EDGE}, -ODD),
        ({"multipleOf": 2}, ODD),
        ({"multipleOf": 3}, 2**60),
        ({"not": {"multipleOf": 3}}, ODD),
        ({"anyOf": [{"type": "null"}, {"maximum": EDGE}]}, ODD),
        ({"$ref": "#/properties/other"}, ODD),
        ({"$ref": "#even"}, ODD),
        ({"$ref": "#/$defs/type", "$defs": {"type": {"multipleOf": 2}}}, ODD),
    ],
)
def test_digits_that_may_break_the_schema_are_refused(rules, written):
    with pytest.raises(DigitsLost):
        output(rules, int(float(written)), written, other={"multipleOf": 2})


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"default": EDGE, "examples": [{"maximum": EDGE}]},
        {"enum": [EDGE, ODD]},
        {"const": ODD},
        {"minimum": 0, "maximum": 2**63 - 1},
        {"maximum": 10**400},
    ],
)
def test_digits_that_cannot_are_restored_whatever_another_field_demands(rules):
    assert output(rules, EDGE, ODD, other={"multipleOf": 2, "maximum": EDGE}) == ODD


def test_a_number_that_the_engine_made_a_string_is_refused_only_if_its_text_had_a_rule():
    assert output({"type": "string"}, str(EDGE), ODD) == str(ODD)
    with pytest.raises(DigitsLost):
        output({"type": "string", "pattern": "2$"}, str(EDGE), ODD)


@pytest.mark.parametrize("kept", [6.022e23, 1.2345678901234567e30, 6022 * 10**15])
def test_an_unstreamed_float_has_no_digits_to_lose(kept):
    assert output({"type": ["number", "null"]}, kept, None, other={"type": "integer"}) == kept


@pytest.mark.parametrize(("rules", "kept"), [({"type": "integer"}, 1e21), ({}, 1e21), ({"type": "number"}, EDGE)])
def test_an_unstreamed_number_that_may_be_an_id_has_lost_them(rules, kept):
    with pytest.raises(DigitsLost):
        output(rules, kept, None)


def test_the_schema_is_read_once_however_many_ids_there_are(monkeypatch):
    path = OutputPath.top({"type": "object", "properties": {"ids": {"items": {"type": "integer"}}}})
    monkeypatch.setattr(translator, "rules_in", None)
    assert with_digits({"ids": [EDGE] * 2000}, {"ids": [ODD] * 2000}, path) == {"ids": [ODD] * 2000}
