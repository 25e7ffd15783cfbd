"""Playwright locators and actions for the web view's elements."""

import json

import pytest

expect = pytest.importorskip("playwright.sync_api").expect


def get_field(page, path):
    return page.locator(f'[data-path="{path}"]')


def get_control(page, path):
    return get_field(page, path).locator("input, select, textarea")


def get_error(page, path):
    return get_field(page, path).locator(".error")


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def click_button(page, name):
    get_button(page, name).click()


def read_spec(page):
    return json.loads(get_control(page, "").input_value())


def wait_for_figures(page):
    """Wait until the result and all its figures are shown, and return the figures' names."""
    expect(page.locator(".finding").first).to_be_visible()
    expect(page.locator(".pending")).to_have_count(0)
    return page.locator("figure").evaluate_all("figures => figures.map(f => f.dataset.figure)")
