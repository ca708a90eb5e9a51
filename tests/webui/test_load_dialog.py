"""The dialog that loads a model shows and changes the settings that the server has."""

import json
import os
import re

import pytest
from playwright.sync_api import expect

from tests.processes import eventually
from tests.serving import serving
from tests.webui.actions import button, field
from tests.webui.models_site import PHONE, models_site, row

TOO_LONG = "16000000"
LONG_NAME = "Mistral-Small-3.2-24B-Instruct-2506-UD-Q4_K_XL"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("loads")


@pytest.fixture(scope="module")
def site(home, hub):
    with models_site(home, hub, "kept", LONG_NAME, "shared", "saved", "idle", "earlier") as site:
        (home / "models/broken.gguf").write_text("<!DOCTYPE html>")
        (home / "models/story.yaml").write_text("{name: story, model: kept.gguf, context_size: 96}")
        yield site


def open_dialog(page, name):
    row(page, name).get_by_role("button", name=re.compile("^(Load|Reload)…")).click()
    return page.get_by_role("dialog", name=f"Load {name}")


def load(page, name, by="Load", **texts):
    dialog = open_dialog(page, name)
    for setting, text in texts.items():
        field(dialog, setting).fill(text)
    button(dialog, by).click()
    expect(dialog).to_be_hidden()


def workers(site, name):
    models = site.server.http.get("/corral/models").json()["models"]
    return [(one["pid"], one["facts"] and one["facts"]["context"]) for one in models if one["name"] == name]


def test_a_model_is_estimated_loaded_and_unloaded(visit):
    page = visit("models")
    expect(row(page, "broken")).to_contain_text("is an HTML page")
    expect(row(page, "broken").get_by_role("button")).to_have_count(0)
    model, dialog = row(page, "story"), open_dialog(page, "story")
    expect(field(dialog, "context")).to_have_attribute("placeholder", "96")
    expect(field(dialog, "threads")).to_have_attribute("placeholder", "1")
    expect(dialog.locator("[name=lora_scale]")).to_have_count(0)
    expect(dialog.locator("[name=rope_scaling]")).to_have_count(1)
    field(dialog, "context").fill("2,5")
    expect(dialog.locator(".estimate")).to_contain_text("Correct the marked field")
    button(dialog, "Save and load").click()
    expect(field(dialog, "context")).to_be_focused()
    field(dialog, "context").fill("256")
    field(dialog, "kv_tokens").fill("128")
    expect(dialog.get_by_role("alert")).to_contain_text("lower the context or raise kv_tokens")
    field(dialog, "kv_tokens").fill("1024")
    expect(dialog.locator(".estimate")).to_contain_text("context 256 of 4,096 · KV cache 1,024")
    expect(model.locator(".state")).to_be_empty()

    names = page.locator(".models h3 > :first-child").all_inner_texts()
    button(dialog, "Load").click()
    expect(model.locator(".state")).to_have_text("loaded")
    expect(button(model, "Reload…")).to_be_focused()
    expect(page.locator(".models h3 > :first-child")).to_have_text(names)
    expect(model).to_contain_text("context 256 · KV cache 1,024")
    button(model, "Unload").click()
    expect(model.locator(".state")).to_be_empty()


def test_a_refusal_or_a_cancel_changes_nothing_and_a_phone_can_still_reach_the_fields(visit, site):
    page = visit("models", **PHONE)
    load(page, LONG_NAME, context="1024")
    before = workers(site, LONG_NAME)
    dialog = open_dialog(page, LONG_NAME)
    fields = dialog.locator(".scroller").bounding_box()
    field(dialog, "context").fill(TOO_LONG)
    expect(dialog.locator(".estimate")).to_contain_text("This does not fit")
    assert dialog.locator(".scroller").bounding_box() == pytest.approx(fields, abs=1)
    button(dialog, "Load").click()
    expect(dialog.get_by_role("alert")).to_contain_text(re.compile(f"^{LONG_NAME} needs .* of memory"))
    assert dialog.locator(".scroller").bounding_box()["height"] > 250
    for control in (field(dialog, "context"), button(dialog, "Load"), button(dialog, "Cancel")):
        expect(control).to_be_in_viewport(ratio=1)
    assert workers(site, LONG_NAME) == before

    field(dialog, "context").fill("512")
    with site.suspended(LONG_NAME) as old:  # The new load cannot finish until the old worker has left.
        button(dialog, "Load").click()
        assert eventually(lambda: '"unloading"' in site.server.http.get("/corral/models").text)
        button(dialog, "Cancel").click()
        assert eventually(lambda: workers(site, LONG_NAME) == before)
    assert eventually(lambda: old.pid not in dict(workers(site, LONG_NAME)))
    assert eventually(lambda: [context for _, context in workers(site, LONG_NAME)] == [1024])
    expect(field(open_dialog(page, LONG_NAME), "context")).to_have_value("1024")


def test_any_browser_sees_the_real_settings_and_changes_one_at_a_time(visit, site):
    site.server.http.post(
        "/corral/load", json={"model": "shared", "settings": {"context": 300, "kv_tokens": 768}}
    )
    page = visit("models")
    load(page, "shared", context="400", keep_alive="-1")
    expect(row(page, "shared")).to_contain_text("context 400 · KV cache 768")

    other = visit("models")
    dialog = open_dialog(other, "shared")
    for setting, text in {"context": "400", "kv_tokens": "768", "keep_alive": "-1"}.items():
        expect(field(dialog, setting)).to_have_value(text)
    button(dialog, "Cancel").click()
    load(other, "shared", context="", kv_tokens="", keep_alive="")
    expect(row(page, "shared")).to_contain_text("context 4,096")
    assert other.evaluate("Object.keys(localStorage).filter((key) => key.includes('settings'))") == []


def test_saved_settings_outlast_a_restart(visit, home):
    page = visit("models")
    load(page, "saved", by="Save and load", context="320")
    dialog = open_dialog(page, "saved")
    expect(dialog).to_contain_text("Saved: context 320.")
    button(dialog, "Cancel").click()
    load(page, "saved", context="")
    expect(row(page, "saved")).to_contain_text("context 4,096")
    with serving(
        "--models-dir", home / "models", "--api-key", "k", env=os.environ | {"CORRAL_HOME": str(home)}
    ) as later:
        loaded = later.http.post("/corral/load", json={"model": "saved"}, headers={"x-api-key": "k"})
    assert loaded.json()["facts"]["context"] == 320
    load(page, "saved", by="Save and load")
    expect(open_dialog(page, "saved")).not_to_contain_text("Saved:")


def test_what_was_lowered_or_does_nothing_is_shown_before_the_load_and_after_it(visit):
    warnings = ["gpu_layers does nothing here: no GPU is in use", "parallel is lowered from 999"]
    page = visit("models")
    dialog = open_dialog(page, "idle")
    for setting, text in {"context": "256", "parallel": "999", "gpu_layers": "10"}.items():
        field(dialog, setting).fill(text)
    expect(dialog.locator(".estimate .warning")).to_contain_text(warnings)
    button(dialog, "Load").click()
    expect(row(page, "idle").locator(".warning")).to_contain_text(warnings)


def test_the_settings_that_an_earlier_release_kept_in_the_browser_are_offered_and_kept(visit):
    page, stored = visit("models"), json.dumps({"context": 200})
    for name in ("earlier", "story"):
        page.evaluate(
            "([name, text]) => localStorage.setItem(`corral.1.settings.${name}`, text)", [name, stored]
        )
    for leave_by in ("Cancel", "Load"):
        dialog = open_dialog(page, "earlier")
        expect(field(dialog, "context")).to_have_value("")
        button(dialog, "Fill them in").click()
        button(dialog, leave_by).click()
    expect(row(page, "earlier")).to_contain_text("context 200")
    button(dialog := open_dialog(page, "story"), "Ignore").click()
    button(dialog, "Cancel").click()
    for name in ("earlier", "story"):
        expect(dialog := open_dialog(page, name)).not_to_contain_text("This browser remembers")
        button(dialog, "Cancel").click()
        assert page.evaluate(f"localStorage.getItem('corral.1.settings.{name}')") == stored


def test_a_guest_loads_a_model_as_it_is_and_needs_a_key_to_change_it(visit):
    page = visit("models", key="guest")
    load(page, "story")
    dialog = open_dialog(page, "story")
    field(dialog, "context").fill("64")
    button(dialog, "Load").click()
    expect(page.get_by_role("dialog")).to_have_count(2)
