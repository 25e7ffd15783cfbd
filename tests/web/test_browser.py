"""The web view in Chromium, against a real service."""

import json
import re
import zipfile

import pytest
from safetensors.numpy import load_file

from tests.services.serving import Server
from tests.services.specs import create_benchmark, create_slow_benchmark
from tests.web.locators import (
    click_button,
    expect,
    get_button,
    get_control,
    get_error,
    wait_for_figures,
)
from tests.web.names import BASELINE, CANDIDATE, JOB

TOKEN = "a-token-of-sixteen-characters"
JARGON = r"(?i)\b(?:arms?|packs?|fused|binds|verdict's seeds|to a loss of|these seeds)\b"


def test_a_job_is_submitted_corrected_watched_and_read(page, service):
    page.goto(service.url)
    page.get_by_role("navigation").get_by_text("New job").click()
    get_control(page, "workload.steps").fill("-5")
    get_control(page, "baseline.search.lr").fill("0.003, 0.01")
    click_button(page, "Submit")
    expect(get_error(page, "workload.steps")).to_contain_text("at least")
    expect(get_control(page, "workload.steps")).to_be_focused()

    get_control(page, "workload.steps").fill("20")
    get_control(page, "seeds").fill("3")
    page.get_by_text("More settings").first.click()
    get_control(page, "tuning.trials").fill("2")
    get_control(page, "name").fill("from the form")
    click_button(page, "Submit")
    expect(page.get_by_role("progressbar")).to_be_visible()
    figures = wait_for_figures(page)

    (job,) = service.client.jobs(name="from the form")
    result = service.client.results(job.id)
    assert result.spec.baseline.search["lr"] == [0.003, 0.01]
    assert result.spec.workload.settings["steps"] == 20
    expect(page.locator(".verdict h2")).to_have_text(result.summary)
    expect(page.locator(".verdict .caution").first).to_have_text("under-tuned: adamw")
    assert figures[:3] == ["effect", "seeds", "validation-by-step"]
    assert {"training-by-step", "rate-by-decay-baseline", "tuning", "tuning-3"} <= set(figures)
    assert {"slice-norm", "correction-ratio", "cap-binds"} <= set(figures)
    expect(page.locator(".verdict")).to_contain_text(result.comparisons[0].tuning_summary)
    assert not re.findall(JARGON, page.locator("#view").inner_text())
    link = page.get_by_role("link", name="Ray dashboard")
    expect(link).to_have_attribute("href", service.client.job(job.id).dashboard_url)
    expect(page.locator(".heading")).to_contain_text("ray-token")


def test_the_form_and_the_text_stay_in_sync_and_files_upload(page, service, tmp_path):
    page.goto(f"{service.url}/#/new")
    click_button(page, "Your own table")
    (tmp_path / "t.csv").write_text("x,y\n1,2\n")
    get_control(page, "workload.data").set_input_files(tmp_path / "t.csv")
    expected = service.client.upload(tmp_path / "t.csv").id
    page.wait_for_function(
        "id => document.querySelector('textarea').value.includes(id)", arg=expected
    )
    get_control(page, "workload.name").select_option("digits-mlp")
    assert json.loads(get_control(page, "").input_value())["workload"] == {"name": "digits-mlp"}

    get_control(page, "").fill(json.dumps(create_benchmark(seeds=5, sedes=1)))
    expect(get_control(page, "seeds")).to_have_value("5")
    click_button(page, "Submit")
    expect(get_error(page, "")).to_contain_text("did you mean 'seeds'")


def test_search_ignores_case_and_word_order_and_finds_ids_and_back_restores_the_scroll_position(
    page, service
):
    for number in range(53):
        job = service.client.submit(
            create_slow_benchmark(60, name=f"Übung {number}", priority=-100)
        )
        service.client.cancel(job.id)
    page.goto(service.url)
    page.get_by_label("Name").fill(job.id)
    expect(page.locator(".jobs strong")).to_have_text(["Übung 52"])
    page.get_by_label("Name").fill("übung")
    expect(page.locator(".jobs li")).to_have_count(50)
    page.get_by_label("Name").fill("51 übung")
    expect(page.locator(".jobs strong", has_text="Übung 51")).to_have_count(1)
    expect(page.get_by_role("button", name="Show more")).to_be_hidden()
    page.get_by_label("Name").fill("übung")
    expect(page.locator(".jobs li")).to_have_count(50)
    click_button(page, "Show more")
    page.get_by_text("Übung 0").click()
    expect(page.locator("h1")).to_have_text("Übung 0")
    page.go_back()
    expect(page.locator(".jobs").get_by_text("Übung 0")).to_be_in_viewport()


def test_a_failed_job_shows_its_cause_and_the_trials_traceback(page, service):
    job = service.client.submit(create_benchmark(candidate="broken", seeds=1))
    page.goto(f"{service.url}/#/jobs/{job.id}")
    expect(page.locator(".verdict.failed")).to_contain_text("ZeroDivisionError")
    page.get_by_text("Trials:").click()
    page.get_by_label("Trials by status").select_option("failed")
    page.locator(".trials tbody tr", has_text="failed").first.click()
    trial = page.get_by_role("region", name="Trial")
    expect(trial).to_contain_text(re.compile(r'Traceback.*plugin\.py", line \d+', re.DOTALL))


def test_names_are_escaped_in_the_list_and_on_a_narrow_page(page, service, markup_job, trace_job):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(service.url)
    page.get_by_label("Kind").select_option("trace")
    expect(page.locator(".jobs li", has_text="onerror")).to_have_count(0)
    page.get_by_label("Kind").select_option("benchmark")
    page.get_by_label("Name").fill("ONERROR")
    expect(page.locator(".jobs strong")).to_have_text([JOB])
    page.locator(".jobs a").click()
    wait_for_figures(page)
    expect(page.locator("h1")).to_have_text(JOB)
    expect(page.locator(".verdict h2")).to_have_text(markup_job[1].summary)
    assert {BASELINE, CANDIDATE} <= set(page.locator("figure text").all_text_contents())
    assert page.locator("#view img, #view i").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_suite_shows_each_comparison_and_figures_follow_the_theme(page, service, diverged_job):
    page.emulate_media(color_scheme="dark")
    page.goto(f"{service.url}/#/jobs/{diverged_job[0]}")
    assert wait_for_figures(page)[:2] == ["effects", "curves"]
    click_button(page, "sgd on friedman-mlp")
    expect(page.locator(".verdict h2").last).to_have_text(diverged_job[1].comparisons[1].summary)
    assert "2-effect" in wait_for_figures(page)
    light = page.locator("figure [fill='#ffffff']").first.evaluate("e => getComputedStyle(e).fill")
    card = page.locator("figure").first.evaluate("e => getComputedStyle(e).backgroundColor")
    assert light == card != "rgb(255, 255, 255)"


def test_a_token_authorizes_the_pages_and_their_downloads(page, service, trace_job):
    with Server(service.home, "--no-scheduler", token=TOKEN) as server:
        page.goto(f"{server.url}/#/jobs/{trace_job[0]}")
        page.get_by_label("Token", exact=True).press("Escape")
        page.get_by_role("alert").get_by_role("button", name="Sign in").click()
        page.get_by_label("Token", exact=True).fill("a wrong one")
        click_button(page, "Sign in")
        expect(page.get_by_role("dialog")).to_contain_text("not accepted")
        page.get_by_label("Token", exact=True).fill(TOKEN)
        click_button(page, "Sign in")
        assert {"convergence", "layers", "along-training", "methods-time"} <= set(
            wait_for_figures(page)
        )
        expect(page.locator(".facts")).to_contain_text("one standard error")
        with page.expect_download() as archive:
            click_button(page, "All files")
        assert "layers.pdf" in zipfile.ZipFile(archive.value.path()).namelist()
        assert TOKEN not in page.url


def test_a_saved_report_shows_with_its_style_and_no_service(page, service, markup_job, tmp_path):
    page.goto(service.client.save_report(markup_job[0], tmp_path / "r.html").as_uri())
    expect(page).to_have_title(f"{JOB} · Kenian")
    expect(page.locator(".grid").first).to_have_css("display", "grid")
    assert page.locator("figure > svg").count() == page.locator("figure").count() >= 9


@pytest.mark.parametrize(("route", "status"), [("/v1/compare", 200), ("/v1/jobs", 202)])
def test_the_examples_of_the_api_documentation_are_accepted(page, service, route, status):
    page.goto(f"{service.url}/docs")
    page.locator(f'.opblock-post [data-path="{route}"]').click()
    click_button(page, "Try it out")
    with page.expect_response(lambda reply: reply.request.method == "POST") as response:
        click_button(page, "Execute")
    assert response.value.status == status
    if status == 202:
        service.client.cancel(response.value.json()["id"])


def test_a_running_job_is_cancelled_and_deleted(page, service):
    job = service.client.submit(create_slow_benchmark(60))
    page.goto(f"{service.url}/#/jobs/{job.id}")
    expect(page.locator(".heading .badge")).to_have_text("running")
    get_button(page, "Cancel").click()
    expect(page.locator(".verdict h2")).to_have_text("The job was cancelled")
    get_button(page, "Delete").hover()  # it has replaced Cancel when the second click arrives
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.get_by_role("dialog").count() == 0
    click_button(page, "Resume")
    click_button(page, "Cancel")
    click_button(page, "Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.locator("h1")).to_have_text("Jobs")
    assert service.http.get(f"/v1/jobs/{job.id}").status_code == 404
    page.go_back()
    expect(page.locator("h2")).to_have_text("There is no such job")


def test_the_delete_dialog_names_its_job_and_closes_on_back(page, service, markup_job):
    job = service.client.submit(create_slow_benchmark(60, name="to be kept"))
    service.client.cancel(job.id)
    page.goto(f"{service.url}/#/jobs/{markup_job[0]}")
    page.goto(f"{service.url}/#/jobs/{job.id}")
    expect(page.locator("h1")).to_have_text("to be kept")
    click_button(page, "Delete")
    expect(page.get_by_role("dialog")).to_contain_text("to be kept")
    page.go_back()
    expect(page.locator("h1")).to_have_text(JOB)
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert service.http.get(f"/v1/jobs/{job.id}").is_success


def test_a_running_job_shows_its_progress_and_trials_and_keeps_an_error(page, service):
    job = service.client.submit(create_slow_benchmark(60, workload={"evaluations": 600}))
    page.goto(f"{service.url}/#/jobs/{job.id}")
    page.route("**/cancel", lambda route: route.fulfill(status=503, json={"detail": "Try later."}))
    click_button(page, "Cancel")
    expect(page.locator(".facts")).to_contain_text(re.compile(r"Time left\s*about \d"))
    expect(page.locator(".verdict tbody tr")).to_have_text([re.compile("sleeper")] * 2)
    page.get_by_text("Trials:").click()
    page.locator(".trials tbody tr", has_text="running").first.click()
    curve = page.get_by_role("region", name="Trial").locator("path.validation_loss")
    expect(curve).not_to_have_attribute("d", curve.get_attribute("d"))  # it grows
    expect(page.get_by_role("alert")).to_have_text("Try later.")


def test_the_list_gives_the_verdict_of_a_cancelled_job(page, service):
    spec = create_benchmark(name="half finished", candidate="sgd")
    slow_arm = {"optimizer": "sleeper", "params": {"lr": 0.01}, "steps": 60_000}
    job = service.client.submit(spec | {"seeds": 1, "candidates": [*spec["candidates"], slow_arm]})
    page.goto(f"{service.url}/#/jobs/{job.id}")
    expect(page.locator(".verdict tbody tr td:nth-child(3)")).to_have_text(["1", "1", "0"])
    click_button(page, "Cancel")
    expect(page.locator(".finding h2")).to_contain_text("sgd")
    summary = service.client.results(job.id, partial=True).summary
    page.goto(f"{service.url}/#/?name=half+finished")
    expect(page.locator(".jobs p")).to_have_text(f"Partial result: {summary}")


def test_a_job_is_extended_and_offers_its_weights_and_sharpness(page, service):
    spec = create_benchmark(steps=6, seeds=1, save_weights=True, track_curvature=True, cache=True)
    job = service.client.submit(spec)
    page.goto(f"{service.url}/#/jobs/{job.id}")
    assert {"sharpness-baseline", "sharpness-candidate"} <= set(wait_for_figures(page))
    click_button(page, "Extend")
    dialog = page.get_by_role("dialog")
    get_control(page, "seeds").fill("2.000")
    click_button(dialog, "Extend")
    expect(get_error(page, "seeds")).to_contain_text("digits only")
    get_control(page, "seeds").fill("2")
    click_button(dialog, "Extend")
    expect(page.locator(".facts")).to_contain_text(re.compile(r"Seeds won\s*\d of 2"))
    page.get_by_text("Trials:").click()
    page.get_by_label("Trials by optimizer").select_option("kenian")
    expect(page.locator(".trials tbody tr")).to_have_count(2)
    page.locator(".trials tbody tr").first.click()
    expect(page.get_by_role("region", name="Trial")).to_contain_text("Reused from another job")
    with page.expect_download() as download:
        click_button(page, "Download the weights")
    assert load_file(download.value.path())
