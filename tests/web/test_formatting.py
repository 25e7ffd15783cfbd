"""Numbers and sentences as a reader sees them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from kenian_schemas.display import formatting
from kenian_schemas.display.page import Finding, Page, Section
from kenian_schemas.display.pages import build_page
from kenian_schemas.display.table import Table, to_single_line
from kenian_services.web.markdown import write_markdown
from tests.web.charts import compare_csv


def test_numbers_that_are_read_together_have_the_same_decimals():
    numbers = formatting.format_numbers([0.07, 0.123456, None], 5, "diverged")
    assert numbers == ["0.07000", "0.12346", "diverged"]
    percentages = formatting.format_percentages([-0.1, 0.023, 0.5], sign="+")
    assert percentages == ["-10.0%", "+2.3%", "+50.0%"]
    assert formatting.format_means([1.5, 0.04859], [0.0021, 0.00304]) == [
        "1.5000 ± 0.0021",
        "0.0486 ± 0.0030",
    ]
    assert formatting.format_numbers([1e-9, 2500.5, 3.1e12]) == ["1.00e-09", "2500", "3.10e+12"]


def test_an_interval_never_rounds_an_end_to_zero():
    assert formatting.format_intervals([(-0.17606, 0.03866)]) == ["[-0.176, 0.039]"]
    assert formatting.format_intervals([(-12.34, -0.00041), None]) == ["[-12.3, -0.0004]", "-"]
    assert formatting.format_intervals([(0.0, 0.00123)]) == ["[0.00000, 0.00123]"]


@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=6))
def test_a_formatted_number_keeps_its_sign_and_order_of_magnitude(values):
    for text, value in zip(formatting.format_numbers(values), values, strict=True):
        assert float(text) == pytest.approx(value, rel=0.5, abs=0)


@given(st.floats(0.04, 0.06))
def test_a_formatted_p_value_stays_on_its_side_of_the_significance_level(p_value):
    text = formatting.format_p_value(p_value)
    assert (text.startswith("<") or float(text) < 0.05) == (p_value < 0.05)


def test_the_detectable_difference_names_its_metric_and_relative_size():
    table = "seed,a,b\n0,2,2.1\n1,2,1.9\n2,2,2.2\n3,2,1.8\n4,2,2.1\n5,2,2"
    result = compare_csv(table, metric="test loss")
    effect = result.comparisons[0].detectable_effect
    expected = f"in test loss must be at least {effect:.3f} ({50 * effect:.0f}% of the baseline's"
    assert any(expected in note for note in build_page(result).findings[0].notes)


@given(st.text("\\`*_[]()<>|&~#!-+.=:/1a \n\"'", min_size=1, max_size=12))
def test_any_name_round_trips_through_markdown(name):
    finding = Finding(f"{name} x", sections=[Section("", tables=[Table("t", ["h"], [[name]])])])
    markdown = write_markdown(Page([finding]), "n")
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    paragraphs = [token.children for token in tokens if token.type == "inline"]
    assert {span.type for spans in paragraphs for span in spans} == {"text"}
    texts = ["".join(span.content for span in spans) for spans in paragraphs]
    assert texts == [
        "n",
        to_single_line(f"{name} x").strip(),
        "t",
        "h",
        to_single_line(name).strip(),
    ]
