"""The routes of the application, called in process."""

import base64
import gzip
import hashlib
import io
import json
import re
import shutil
from dataclasses import replace
from unittest.mock import Mock

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

from jbc.io import dicom as dicom_files
from jbc.io.images import nifti
from jbc.model.scores import Scores
from jbc.serve.record import read_record
from jbc.serve.request_options import RequestOptions
from jbc.serve.scorer import MAX_FRAMES, Scorer, hash_model
from tests.assertions import raises_input_error

NOISE = np.random.default_rng(0).integers(256, size=(3, 90, 120), dtype=np.uint8)


def encode_png(pixels, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", **options)
    return buffer.getvalue()


def encode_dicom(pixels):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.PatientName, dataset.PatientID = "Roe^Jane", "hospital-id"
    dataset.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize)
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def assert_results_equal(response, expected):
    """Assert that the results in `response` equal `expected`, a table from `Model.predict`."""
    assert response.status_code == 200, response.text
    served = pd.DataFrame(response.json()["results"]).drop(columns="frame")
    expected = expected.drop(columns=["id", "path"])
    pd.testing.assert_frame_equal(served, expected, check_dtype=False, check_like=True, atol=1e-5)


@pytest.mark.parametrize(
    "content_type",
    [None, "application/x-www-form-urlencoded", "application/json", "multipart/form-data", "form"],
)
def test_predict_matches_model_for_any_content_type(client, scorer, content_type, tmp_path):
    path, content = tmp_path / "scan.png", encode_png(NOISE[0])
    path.write_bytes(content)
    if content_type == "form":
        response = client.post("/predict", files={"file": content})
    else:
        headers = {"Content-Type": content_type} if content_type else {}
        response = client.post("/predict", content=content, headers=headers)
    assert_results_equal(response, scorer.model.predict(path))
    assert response.json()["content_hash"] == hashlib.sha256(content).hexdigest()
    assert response.json()["positive_class"] == "malignant"


def test_predict_decodes_each_frame_once_and_limits_frame_count(client, scorer, monkeypatch):
    content = encode_dicom(NOISE * np.uint16(257))
    read_frame = Mock(wraps=dicom_files.read_frame)
    monkeypatch.setattr(dicom_files, "read_frame", read_frame)
    response = client.post("/predict", content=content)
    assert [result["frame"] for result in response.json()["results"]] == [1, 2, 3]
    assert read_frame.call_count == 3
    rejection = client.post(
        "/predict", content=encode_dicom(np.zeros((MAX_FRAMES + 1, 8, 8), np.uint8))
    )
    assert (rejection.status_code, read_frame.call_count) == (422, 3)
    assert str(MAX_FRAMES) in rejection.text
    assert_results_equal(response, scorer.model.predict(content))


def test_score_case_decodes_only_its_frame(scorer, monkeypatch):
    read_frame = Mock(wraps=dicom_files.read_frame)
    monkeypatch.setattr(dicom_files, "read_frame", read_frame)
    dataset = scorer.load_cases(encode_dicom(NOISE), RequestOptions())
    assert read_frame.call_count == 0
    assert scorer.score_case(dataset, 1).frame == 2
    assert read_frame.call_count == 1


def test_predict_decompresses_nifti_volume_once_for_all_slices(client, monkeypatch):
    content = gzip.compress(nibabel.Nifti1Image(NOISE.T, np.eye(4)).to_bytes())
    decode_volume = Mock(wraps=nifti._decode)
    monkeypatch.setattr(nifti, "_decode", decode_volume)
    assert len(client.post("/predict", content=content).json()["results"]) == 3
    assert decode_volume.call_count == 1


def test_predict_keeps_tiff_page_numbers_after_skipped_preview(client):
    first, last = map(Image.fromarray, NOISE[:2])
    buffer = io.BytesIO()
    first.save(buffer, "TIFF", save_all=True, append_images=[first.reduce(4), last])
    results = client.post("/predict", content=buffer.getvalue()).json()["results"]
    assert [result["frame"] for result in results] == [1, 3]


def test_predict_decodes_16_bit_image_at_training_bit_depth(make_client, make_scorer):
    scorer_12_bit, content = make_scorer({"data.bits": 12}), encode_png(NOISE[0].astype(np.uint16))
    assert_results_equal(
        make_client(scorer_12_bit).post("/predict", content=content),
        scorer_12_bit.model.predict(content),
    )


def test_predict_computes_glcm_before_resizing_if_configured(make_client, make_scorer):
    full_size_scorer, resizing_scorer = (
        make_scorer({"data.glcm_before_resizing": is_enabled}) for is_enabled in (True, False)
    )
    content = encode_png(NOISE[0])
    expected = full_size_scorer.model.predict(content)
    assert (
        abs(expected["log_odds"][0] - resizing_scorer.model.predict(content)["log_odds"][0]) > 1e-3
    )
    assert_results_equal(make_client(full_size_scorer).post("/predict", content=content), expected)


def test_predict_returns_class_scores_for_multiclass_model(
    make_client, make_scorer, scorer, image_bytes, monkeypatch
):
    table = scorer.model.predict(image_bytes).assign(score_a=0.2, score_b=0.3, score_c=0.5)
    monkeypatch.setattr(Scores, "to_case_table", lambda *_: table)
    population = scorer.model.population._replace(prevalence=np.full((1, 3), 1 / 3))
    response = make_client(make_scorer(classes=("a", "b", "c"), population=population)).post(
        "/predict", content=image_bytes
    )
    assert response.json()["results"][0]["class_scores"] == {"a": 0.2, "b": 0.3, "c": 0.5}


def test_predict_returns_heatmap_overlay_without_image_metadata(stub_heatmap, client, log):
    content = encode_png(np.full((1500, 600), 128, np.uint8), icc_profile=b"Jane Roe")
    (result,) = client.post("/predict", content=content).json()["results"]
    url_prefix, payload = result["heat_map"].split(",")
    heatmap = Image.open(io.BytesIO(base64.b64decode(payload)))
    assert (url_prefix, heatmap.size, heatmap.info) == ("data:image/png;base64", (410, 1024), {})
    assert np.asarray(heatmap)[0, [0, -1]].argmax(-1).tolist() == [0, 2]
    assert result["heat_colours"] == {"benign": "#145aff", "malignant": "#ff1e00"}
    assert "heat_map" not in log.read_entries()[0]["results"][0]
    assert "heat_map" not in client.post("/predict?heat_map=false", content=content).text


def test_predict_with_lesion_model_requires_position_or_crop(make_client, make_scorer):
    lesion_scorer, whole_image = make_scorer(lesion_origin="bottom-left"), encode_png(NOISE[0])
    client, position = make_client(lesion_scorer), {"x": 30, "y": 25, "radius": 20}
    rejection = client.post("/predict", content=whole_image)
    assert rejection.status_code == 422
    assert all(value in rejection.text for value in ("radius", "bottom-left", "cropped=true"))
    expected = lesion_scorer.model.predict(whole_image, lesion=(30, 25, 20))
    assert_results_equal(client.post("/predict", content=whole_image, params=position), expected)
    assert_results_equal(
        client.post("/predict", files={"file": whole_image}, data=position), expected
    )
    top_left_position = position | {"y": 64, "origin": "top-left"}
    assert_results_equal(
        client.post("/predict", content=whole_image, params=top_left_position), expected
    )
    crop = encode_png(NOISE[0, 44:84, 10:50])
    assert_results_equal(client.post("/predict?cropped=true", content=crop), expected)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("heatmap=0", "Did you mean 'heat_map'?"),
        ("heat_map=perhaps", "heat_map: "),
        ("x=1&y=2", "all three"),
        ("x=1&x=2", "option x is repeated"),
        ("x=nan&y=2&radius=3", "x: "),
        ("x=1&y=2&radius=0", "positive radius"),
        ("x=1e300&y=2&radius=3", "lies outside"),
        ("x=1&y=2&radius=3&cropped=on", "not both"),
        ("origin=middle", "bottom-left"),
    ],
)
def test_predict_returns_422_for_invalid_option(client, image_bytes, query, message):
    response = client.post(f"/predict?{query}", content=image_bytes)
    assert response.status_code == 422
    assert message in response.json()["detail"]


def test_predict_never_returns_500_for_corrupt_files(client):
    rng, statuses = np.random.default_rng(0), set()
    tiff = io.BytesIO()
    Image.fromarray(NOISE[0, :8, :8]).save(tiff, "TIFF")
    for original in (encode_png(NOISE[0, :8, :8]), encode_dicom(NOISE[0, :8, :8]), tiff.getvalue()):
        for _ in range(12):
            content = bytearray(
                original[: rng.choice([len(original), rng.integers(1, len(original))])]
            )
            content[rng.integers(len(content))] = rng.integers(256)
            statuses.add(client.post("/predict", content=bytes(content)).status_code)
    assert statuses == {200, 422}


def test_audit_log_records_every_request_without_client_text(make_client, scorer, log, token):
    client, content = make_client(token=token), encode_dicom(NOISE[0])
    client.post("/predict", content=content, headers={"Authorization": "Bearer Roe"})
    client.headers.update({"Authorization": f"Bearer {token}", "X-Forwarded-For": "Roe"})
    response = client.post("/predict", files={"file": ("Roe.dcm", content)}).json()
    client.post("/predict?name=Roe", content=content)
    client.put("/Roe.dcm", content=content)
    entries, content_hash = log.read_entries(), hashlib.sha256(content).hexdigest()
    assert [(entry["status"], entry["route"], entry["content_hash"]) for entry in entries] == [
        (401, "/predict", None),
        (200, "/predict", content_hash),
        (422, "/predict", content_hash),
        (404, None, None),
    ]
    assert [entry["results"] for entry in entries] == [[], response["results"], [], []]
    assert {entry["model_hash"] for entry in entries} == {response["model_hash"], scorer.model_hash}
    assert all(pd.Timestamp(entry["time"]).tzinfo for entry in entries)
    assert not re.search(f"Roe|hospital|{token}", log.getvalue().decode())


def test_predict_returns_503_if_audit_log_write_fails(make_client, image_bytes):
    class FullDisk(io.BytesIO):
        def write(self, content):
            return len(content) // 2

    response = make_client(log=FullDisk()).post("/predict", content=image_bytes)
    assert response.status_code == 503
    assert response.json() == {
        "detail": "The server cannot write its audit log: No space left on device."
    }


def test_openapi_describes_routes_and_docs_forbid_external_resources(make_client, scorer, token):
    client = make_client(token=token)
    spec = client.get("/openapi.json").json()
    assert {*spec["paths"], "/", "/docs", "/openapi.json"} == client.app.routes
    post = spec["paths"]["/predict"]["post"]
    assert {"heat_map", "x", "y", "radius"} <= {option["name"] for option in post["parameters"]}
    assert set(post["requestBody"]["content"]) >= {"multipart/form-data"}
    assert post["security"]
    assert "refer" in spec["components"]["schemas"]["Result"]["required"]
    assert client.get("/health").json() == {"status": "ok", "model_hash": scorer.model_hash}
    assert "default-src 'none'" in client.get("/docs").headers["content-security-policy"]
    assert make_client().get("/redoc").status_code == 404


def test_read_record_reports_training_counts_and_test_metrics(
    saved_run, make_client, scorer, tmp_path
):
    run = shutil.copytree(saved_run, tmp_path / "run")
    splits = pd.read_csv(saved_run / "splits.csv")
    metrics = json.loads((run / "metrics.json").read_text())
    metrics["test"]["recall"] = recall = {"value": 0.75, "low": 0.61, "high": 0.86}
    (run / "metrics.json").write_text(json.dumps(metrics))
    client = make_client(replace(scorer, record=read_record(run)))
    record, training_cases = client.get("/model").json()["record"], splits[splits["part"] != "test"]
    assert f"on {len(training_cases)} images" in record["training"]
    assert f"from {training_cases['patient'].nunique()} patients" in record["training"]
    assert record["figures"]["Sensitivity for malignant"] == recall
    assert "AUC" not in record["figures"]  # Its confidence interval is 0 to 1.
    assert "0.75 (0.61 to 0.86)" in client.get("/").text
    (run / "metrics.json").unlink()
    assert "are unknown" in make_client(replace(scorer, record=read_record(run))).get("/").text


def test_hash_model_depends_only_on_model_files(saved_run, scorer, tmp_path):
    moved_run = shutil.copytree(saved_run, tmp_path / ".elsewhere/run")
    (moved_run / "config.toml").write_text("")
    (moved_run / "model/.DS_Store").write_text("")
    assert hash_model(moved_run) == scorer.model_hash
    (moved_run / "model/fold-1.safetensors").write_bytes(b"other weights")
    assert hash_model(moved_run) != scorer.model_hash


def test_scorer_from_run_rejects_table_model(saved_run, scorer, monkeypatch):
    table_model = replace(scorer.model, takes_images=False)
    monkeypatch.setattr("jbc.serve.scorer.load", lambda run, **_: table_model)
    with raises_input_error("table_model_unsupported", saved_run):
        Scorer.from_run(saved_run)
