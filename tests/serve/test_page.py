"""The upload page and the API reference, in real browsers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from jbc.model.stages.out_of_distribution import OutOfDistributionStage
from jbc.serve.schema import Result

MARKUP = "<img src=x onerror=alert(1)>"
DROP_SCRIPT = """
const dataTransfer = new DataTransfer();
for (const [name, bytes] of arguments[0])
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
if (!arguments[0].length) dataTransfer.setData("text/plain", "a few words");
dispatchEvent(new DragEvent("drop", {dataTransfer, cancelable: true}));
"""


@pytest.fixture
def image_path(image_bytes, tmp_path):
    path = tmp_path / "probe.png"
    path.write_bytes(image_bytes)
    return path


def drop_files(tab, *files):
    """Dispatch a drop event with `files`, which are (name, content) pairs, or with text if none."""
    tab.run(DROP_SCRIPT, [[name, list(content)] for name, content in files])


def select_file(tab, image_path):
    tab.find("[type=file]").send_keys(str(image_path))


def list_predict_statuses(log):
    return [entry["status"] for entry in log.read_entries() if entry["route"] == "/predict"]


def test_page_shows_result_of_dropped_file_and_escapes_names(
    stub_heatmap, tab, start_server, make_scorer, image_bytes, log
):
    from selenium.webdriver import ActionChains

    scorer = make_scorer(classes=(f"{MARKUP}a", f"{MARKUP}b"))
    tab.open(start_server(scorer))
    assert scorer.model.rule()["text"] in tab.get_text("#about")
    assert scorer.record.training in tab.get_text("#about")
    drop_files(tab, (f"{MARKUP}.png", image_bytes))
    tab.wait_for_text("#status", f"Scored {MARKUP}.png")
    row, results_text = scorer.model.predict(image_bytes).iloc[0], tab.get_text("#results")
    for expected_text in (row["predicted"], f"{row['score']:.3f}", f"{row['threshold']:.3f}"):
        assert expected_text in results_text
    assert tab.run("return [...document.images].map(image => image.naturalWidth)") == [64]
    tab.assert_responsive_and_self_contained()

    tab.run("addEventListener('dragstart', event => window.dragged = !event.defaultPrevented)")
    tab.run("document.images[0].scrollIntoView({block: 'center'})")
    mouse = ActionChains(tab.driver, 20).click_and_hold(tab.find("img"))
    mouse.move_by_offset(20, -20).move_by_offset(60, -60).release().perform()
    assert tab.run("return window.dragged") is False
    drop_files(tab)
    assert (tab.get_text("#results"), tab.get_text("#error")) == (results_text, "")
    assert list_predict_statuses(log) == [200]
    assert not tab.find_accessibility_violations()


def test_page_allows_reselecting_file_after_error(tab, start_server, image_path, image_bytes, log):
    tab.open(start_server())
    for content, expected_error in {
        b"": "probe.png is empty",
        b"no image": "probe.png: Cannot read",
    }.items():
        image_path.write_bytes(content)
        select_file(tab, image_path)
        tab.wait_for_text("#error", expected_error)
        assert "curl" not in tab.get_text()
        # A file dialog fires no change event if the input already has the selected file.
        assert not tab.find("#file").get_property("value")
    image_path.write_bytes(image_bytes)
    select_file(tab, image_path)
    tab.wait_for_text("#status", "Scored probe.png")
    assert (list_predict_statuses(log), tab.get_text("#error")) == ([422, 200], "")
    drop_files(tab, ("a.png", image_bytes), ("b.png", image_bytes))
    assert "one file at a time" in tab.get_text("#error")
    assert not tab.get_text("#results")


def test_page_hides_class_score_and_heatmap_of_out_of_distribution_image(
    stub_heatmap, tab, start_server, scorer, image_path, monkeypatch
):
    monkeypatch.setattr(
        OutOfDistributionStage,
        "detect_out_of_distribution",
        lambda self, features, *_, **__: np.ones(len(features), bool),
    )
    tab.open(start_server())
    select_file(tab, image_path)
    tab.wait_for_text("#status", "Out-of-distribution")
    results_text = tab.find("#results").get_property("innerHTML")
    assert "is out-of-distribution" in results_text
    assert not any(word in results_text for word in (*scorer.model.classes, "Score", "<img"))


def test_page_submits_token_and_lesion_position(tab, start_server, make_scorer, image_path, token):
    scorer = make_scorer(lesion_origin="bottom-left")
    tab.open(start_server(scorer, token))
    tab.find("#token").send_keys("wrong")
    select_file(tab, image_path)
    tab.wait_for_text("#error", "token is invalid")
    assert "malignant" not in tab.driver.page_source
    tab.find("#token").clear()
    for field, value in {"#token": token, "[name=x]": 20, "[name=y]": 24}.items():
        tab.find(field).send_keys(value)
    tab.find("[name=radius]").send_keys("16\ue007")  # WebDriver's code for Enter.
    tab.wait_for_text(
        "#results", f"{scorer.model.predict(image_path, lesion=(20, 24, 16))['score'][0]:.3f}"
    )
    assert "Scored with x: 20; y: 24; radius: 16." in tab.get_text("#results")
    tab.wait_for_text("#about", scorer.record.training)
    assert not tab.find_accessibility_violations()


def test_docs_form_sends_request_and_shows_response(tab, start_server, scorer, image_path, token):
    tab.open(start_server(token=token))
    tab.find("a[href=docs]").click()
    tab.wait_for_text("h1", "API reference")
    select_file(tab, image_path)
    for field, value in {"#token": token, "[name=x]": 20, "[name=y]": 24}.items():
        tab.find(field).send_keys(value)
    tab.find("button").click()
    tab.wait_for_text(".response", "all three")
    tab.find("[name=radius]").send_keys("16\ue007")
    tab.wait_for_text("[role=status]", "Status 200")
    (result,) = json.loads(tab.get_text(".response"))["results"]
    expected = scorer.model.predict(image_path, lesion=(20, 24, 16))
    assert result["score"] == pytest.approx(expected["score"][0], abs=1e-5)
    assert "?x=20&y=24&radius=16" in tab.get_text(".command")
    assert token not in tab.get_text()
    assert all(name in tab.get_text() for name in Result.model_fields)
    tab.assert_responsive_and_self_contained()
    assert not tab.find_accessibility_violations()


def test_cross_origin_page_cannot_post(tab, start_server, log):
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as other_server:
        threading.Thread(target=other_server.serve_forever, args=[0.01], daemon=True).start()
        tab.open(f"http://127.0.0.1:{other_server.server_port}")
        other_server.shutdown()
    post_script = (
        "return fetch(arguments[0], {method: 'POST', body: 'x', mode: 'no-cors'}).then(() => 0)"
    )
    tab.run(post_script, f"{start_server()}/predict")
    assert list_predict_statuses(log) == [403]
