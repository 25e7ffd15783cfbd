"""The Compare view in Chromium: a verdict is about the table and the options that are shown."""

import re

import pytest

from tests.web.locators import click_button, expect, get_control, get_error, get_field

TWO_METRICS = "seed,optimizer,val/top1,val/loss\n" + "".join(
    f"{seed},sgd,0.7{seed},0.5{seed}\n{seed},adamw,0.8{seed},0.4{seed}\n" for seed in range(6)
)


def build_table(header, baseline, candidate):
    rows = (f"{seed},{baseline + seed / 1000},{candidate + seed / 999}" for seed in range(6))
    return "\n".join([header, *rows])


@pytest.fixture
def compare_page(page, service):
    page.goto(f"{service.url}/#/compare")
    return page


def expect_verdict(page, text):
    click_button(page, "Compare")
    expect(page.locator(".verdict h2")).to_contain_text(text)


def test_runs_made_elsewhere_are_compared(compare_page):
    expect_verdict(page := compare_page, "assuming that lower is better")
    expect(page.locator(".facts")).to_contain_text("[-0.176, 0.039]")
    get_control(page, "").fill("seed,a,b\n0,1,2\n0,1,2")
    click_button(page, "Compare")
    expect(get_error(page, "")).to_contain_text("Seed 0 is in rows")
    expect(page.locator(".facts")).to_have_count(0)


def test_compare_offers_a_tables_columns_and_keeps_no_stale_verdict(compare_page, tmp_path):
    page = compare_page
    rows = "".join(f"{n},{n}.5,0.7{n},{n}.25,0.8{n},0.6\n" for n in range(6))
    (path := tmp_path / "runs.csv").write_text("seed,a_loss,a_acc,b_loss,b_acc,c_acc\n" + rows)
    page.get_by_label("Or open a file").set_input_files(path)
    expect(get_error(page, "metric")).to_contain_text("several measures")
    path.write_text("changed on disk")
    get_control(page, "metric").select_option("acc")
    get_field(page, "arms").get_by_label("c", exact=True).uncheck()
    click_button(page, "Compare")
    expect(get_error(page, "lower_is_better")).to_contain_text("'acc' does not")
    get_control(page, "lower_is_better").select_option("false")
    expect_verdict(page, "b is better than a")

    page.get_by_role("navigation").get_by_text("New job").click()
    expect(page.locator("h1")).to_have_text("New job")
    page.go_back()
    page.reload()
    expect(get_control(page, "")).to_have_value(re.compile("^seed,a_loss"))
    expect(page.locator(".verdict h2")).to_contain_text("b is better than a")
    get_control(page, "baseline").select_option("b")
    expect(page.locator(".verdict")).to_have_count(0)
    expect_verdict(page, "a is worse than b")


def test_another_metric_resets_the_direction_and_keeps_the_baseline(compare_page):
    page = compare_page
    get_control(page, "").fill(TWO_METRICS)
    get_field(page, "metric").locator("select").select_option("val/top1")
    get_field(page, "baseline").locator("select").select_option("adamw")
    get_control(page, "lower_is_better").select_option("false")
    expect_verdict(page, "sgd is worse than adamw")
    get_control(page, "metric").select_option("val/loss")
    expect(get_control(page, "lower_is_better")).to_have_value("")
    expect_verdict(page, re.compile("sgd is worse than adamw.* val/loss is .* higher"))


def test_another_table_resets_the_direction_and_a_corrected_value_does_not(compare_page):
    page = compare_page
    get_control(page, "").fill(table := build_table("seed,a,b", 0.7, 0.8))
    get_control(page, "lower_is_better").select_option("false")
    get_control(page, "").fill(table.replace("0,0.7,", "0,0.71,"))
    expect_verdict(page, "b is better than a")
    get_control(page, "").fill(build_table("seed,a,b", 3.1, 3.0))
    expect(get_control(page, "lower_is_better")).to_have_value("")
    expect_verdict(page, "b is better than a")


def test_arrows_and_percent_signs_in_headers_do_not_imply_a_loss(compare_page):
    page = compare_page
    get_control(page, "").fill(build_table("seed,AdamW ↑,Muon ↑", 70, 80))
    expect_verdict(page, re.compile("Muon.* is better than AdamW"))
    get_control(page, "").fill(build_table("seed,AdamW (%),Muon (%)", 70, 80))
    click_button(page, "Compare")
    expect(get_error(page, "lower_is_better")).to_contain_text("higher")


def test_the_margin_is_a_percentage(compare_page):
    page = compare_page
    get_control(page, "").fill(
        "seed,a,b\n" + "".join(f"{n},100,{100 + 4 * (-1) ** n}\n" for n in range(6))
    )
    for margin, verdict in (("1", "inconclusive"), ("10%", "equivalent"), ("1 %", "inconclusive")):
        get_control(page, "margin").fill(margin)
        expect_verdict(page, verdict)
        expect(page.locator("figcaption").first).to_contain_text(f"under {margin.strip(' %')}% of")
    get_control(page, "margin").fill("150")
    click_button(page, "Compare")
    expect(get_error(page, "margin")).to_contain_text("150%")
