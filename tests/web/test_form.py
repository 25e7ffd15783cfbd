"""The form for a new job, in Chromium: the submitted spec matches the inputs."""

import json
import re

import pytest

from tests.services.specs import create_benchmark
from tests.web.locators import (
    click_button,
    expect,
    get_button,
    get_control,
    get_error,
    get_field,
    read_spec,
)

TABLE = 'Prices\n"size, in m",city,price\n' + "".join(f"{n}.5,c{n % 3},{n}.25\n" for n in range(40))


@pytest.fixture
def submit_form(page, service):
    """Submit the form, and return the job, which is cancelled at once."""

    def submit_form():
        click_button(page, "Submit")
        page.wait_for_url(re.compile("#/jobs/"))
        service.client.cancel(job_id := page.url.rpartition("/")[2])
        return service.client.job(job_id)

    return submit_form


def open_form(page, service, example):
    page.goto(f"{service.url}/#/new")
    click_button(page, example)
    expect(page.locator('[data-path$="optimizer"] select').first).to_be_visible()


def choose_file(page, path, name, text=TABLE):
    file = {"name": name, "mimeType": "text/csv", "buffer": text.encode()}
    get_control(page, path).set_input_files(file)


@pytest.mark.parametrize("stored_spec", ["submitted", "only resolved"])
def test_a_copy_gives_what_a_fresh_form_gives_with_the_same_choices(
    page, service, submit_form, stored_spec
):
    def edit_and_submit():
        get_control(page, "candidates.0.optimizer").select_option("soap")
        get_control(page, "candidates.1.optimizer").select_option("sgd")
        get_control(page, "baseline.search.lr").fill("0.002, 0.02")
        return submit_form().spec

    def open_form_with_two_kenians():
        open_form(page, service, "A suite")
        get_field(page, "candidates.1.optimizer").locator("xpath=../..").get_by_text(
            "Remove"
        ).click()
        click_button(page, "Add a candidate")

    def remove_submitted_spec(route):
        route.fulfill(json=route.fetch().json() | {"submitted_spec": None})

    open_form_with_two_kenians()
    original = submit_form()
    if stored_spec == "only resolved":
        page.route(f"**/v1/jobs/{original.id}", remove_submitted_spec, times=1)
    page.goto(f"{service.url}/#/new?from={original.id}")
    copy = edit_and_submit()
    open_form_with_two_kenians()
    fresh = edit_and_submit()
    assert [arm.title for arm in copy.candidates] == ["soap", "sgd"]
    for workload in ("digits-mlp", "friedman-mlp"):
        assert copy.baseline.select_workload(workload).search["lr"] == [0.002, 0.02]
        for copied_arm, fresh_arm in zip(copy.arms, fresh.arms, strict=True):
            assert (
                copied_arm.select_workload(workload).params
                == fresh_arm.select_workload(workload).params
            )
    assert copy == fresh or stored_spec == "only resolved"


def test_a_table_offers_its_columns_and_its_job_names_the_file(page, service, submit_form):
    open_form(page, service, "Your own table")
    click_button(page, "Submit")
    expect(get_error(page, "workload.data")).to_have_text("Choose a file.")
    choose_file(page, "workload.data", "Preise März.csv")
    options = get_field(page, "workload.target").locator("option")
    expect(options).to_have_text(["", "size, in m", "city", "price"])
    get_control(page, "workload.target").select_option("price")
    get_field(page, "workload.ignore").get_by_label("size, in m").check()
    get_control(page, "name").fill("mine")
    settings = submit_form().spec.workload.settings
    assert (settings["target"], settings["ignore"]) == ("price", ["size, in m"])
    expect(page.locator(".meta")).to_contain_text("Preise März.csv")


def test_a_failed_replacement_leaves_an_error_and_no_job(page, service):
    open_form(page, service, "Your own table")
    choose_file(page, "workload.data", "old.csv")
    get_field(page, "workload.target").locator("select").select_option("price")
    jobs_before = service.client.jobs()[:1]
    choose_file(page, "workload.data", "new.csv", "")
    for _ in range(2):
        click_button(page, "Submit")
        error = get_error(page, "workload.data")
        expect(error).to_have_text("new.csv was not uploaded: the upload is empty")
    assert "old.csv" not in get_control(page, "").input_value()
    assert "data" not in read_spec(page)["workload"]
    assert [job.id for job in service.client.jobs()[:1]] == [job.id for job in jobs_before]


def test_a_lost_response_a_reload_and_a_second_submit_make_one_job(page, service, submit_form):
    open_form(page, service, "Kenian against AdamW")
    get_control(page, "name").fill("answer lost")
    page.get_by_text("More settings").first.click()
    get_control(page, "tuning.shared").select_option("true")
    page.route("**/v1/jobs", lambda route: (route.fetch(), route.abort()), times=1)
    click_button(page, "Submit")
    expect(get_error(page, "")).to_have_text("The service does not answer.")
    page.reload()
    expect(get_control(page, "name")).to_have_value("answer lost")
    job = submit_form()
    assert [match.id for match in service.client.jobs(name="answer lost")] == [job.id]
    assert job.spec.tuning.shared
    page.get_by_role("navigation").get_by_text("New job").click()
    expect(get_control(page, "name")).to_have_value("")


def test_a_double_click_removes_one_candidate(page, service):
    open_form(page, service, "A suite")
    click_button(page, "Add a candidate")
    get_button(page, "Remove").first.dblclick()
    assert [arm["optimizer"] for arm in read_spec(page)["candidates"]] == ["sgd", "kenian"]


def test_a_replaced_table_does_not_keep_the_old_ones_columns(page, service):
    open_form(page, service, "Your own table")
    choose_file(page, "workload.data", "old.csv")
    get_field(page, "workload.target").locator("select").select_option("price")
    get_field(page, "workload.ignore").get_by_label("city").check()
    choose_file(page, "workload.data", "new.csv", "x,y\n" + "1,2\n" * 40)
    expect(get_field(page, "workload.target").locator("option")).to_have_text(["", "x", "y"])
    assert read_spec(page)["workload"].keys() == {"name", "data"}


def test_gray_defaults_and_the_plan_are_what_the_service_will_run(page, service, submit_form):
    open_form(page, service, "Kenian against AdamW")
    plan = page.get_by_role("status", name="Plan")
    get_control(page, "budget.runs").fill("3")
    expect(plan).to_contain_text(re.compile("No plan yet.*budget"))
    get_control(page, "budget.runs").fill("120")
    expect(get_control(page, "candidates.0.params.lr")).to_have_attribute("placeholder", "tuned")
    betas = get_control(page, "candidates.0.params.betas")
    expect(betas).to_have_attribute("placeholder", "see beta1 and beta2")
    expected_plan = service.http.post("/v1/plans?timing=false", json=read_spec(page)).json()
    expect(plan).to_contain_text(expected_plan["summary"])

    page.get_by_role("region", name="Baseline").get_by_text("More settings").click()
    get_control(page, "baseline.params.lr").fill("0.004")
    candidate = page.get_by_role("region", name="Candidate")
    expect(candidate).to_contain_text("tunes nothing; lr is fixed at 0.004")
    placeholders = candidate.locator('[data-path*=".params."] input').evaluate_all(
        "inputs => inputs.map(i => [i.closest('[data-path]').dataset.path, i.placeholder])"
    )
    get_control(page, "workload.steps").fill("20")
    expect(plan).to_have_attribute("aria-busy", "false")
    click_button(page, "Estimate the time")
    expect(get_button(page, "Estimate the time")).to_have_count(0)
    spec = submit_form().spec
    assert spec.budget.runs == 120
    assert len(placeholders) > 5
    for path, text in placeholders:
        value = spec.candidates[0].params[path.rpartition(".")[2]]
        assert text == "automatic" if value is None else json.loads(f"[{text}]") in ([value], value)


def test_the_form_shows_and_keeps_the_short_forms_of_a_spec(page, service):
    open_form(page, service, "Kenian against AdamW")
    spec = {"kind": "benchmark", "workload": "friedman-mlp", "candidates": ["sgd"]}
    get_control(page, "").fill(json.dumps(spec))
    expect(get_control(page, "candidates.0.optimizer")).to_have_value("sgd")
    get_control(page, "workload.steps").fill("7")
    assert read_spec(page)["workload"] == {"name": "friedman-mlp", "steps": 7}


def test_ambiguous_numbers_are_rejected(page, service, submit_form):
    open_form(page, service, "Kenian against AdamW")
    get_control(page, "baseline.search.lr").fill("0,01")
    get_control(page, "workload.steps").fill("1.000")
    click_button(page, "Submit")
    expect(get_error(page, "baseline.search.lr")).to_contain_text("with a point (0.01)")
    expect(get_error(page, "workload.steps")).to_contain_text("digits only")
    get_control(page, "baseline.search.lr").fill("0.01,3e-2")
    get_control(page, "workload.steps").fill("1e3")
    spec = submit_form().spec
    assert (spec.baseline.search["lr"], spec.workload.settings["steps"]) == ([0.01, 0.03], 1000)


def test_an_example_replaces_an_edited_form_only_after_confirmation(page, service):
    open_form(page, service, "Kenian against AdamW")
    get_control(page, "name").fill("mine")
    click_button(page, "A suite")
    click_button(page, "Keep editing")
    assert read_spec(page)["name"] == "mine"
    click_button(page, "A suite")
    click_button(page, "Discard")
    expect(get_control(page, "name")).to_have_value("")
    assert "workloads" in read_spec(page)


def test_a_copy_drops_stale_names_and_outlives_its_original(page, service, submit_form):
    upload = service.http.post("/v1/artifacts", content=TABLE.replace("city", "town")).json()
    workload = {"name": "table-mlp", "data": upload["id"], "target": "price"}
    candidate = {"optimizer": "kenian", "label": "Kenian, no gate"}
    original = service.client.submit(
        create_benchmark("adamw", candidate, workload=workload, name="Kenian wins")
    )
    service.client.cancel(original.id)
    page.goto(f"{service.url}/#/new?from={original.id}")
    get_field(page, "candidates.0.optimizer").locator("select").select_option("sgd")
    assert service.http.delete(f"/v1/jobs/{original.id}").is_success
    page.reload()
    expect(page.locator(".meta")).to_contain_text("A copy of “Kenian wins”")
    copy = submit_form()
    assert (copy.spec.candidates[0].title, copy.spec.workload.settings["data"]) == (
        "sgd",
        upload["id"],
    )
    assert "kenian" not in copy.name.lower()
