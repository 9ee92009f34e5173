"""`jbc audit` reports unreadable files, duplicates, label conflicts and data leakage."""

import json
import shutil

from PIL import Image

import jbc


def test_audit_reports_no_defects_for_clean_data(images):
    findings = jbc.audit(images)
    assert findings["classes"]["benign"] == {"cases": 24, "patients": 8}
    assert not any(findings[name] for name in ("duplicates", "conflicts", "unreadable", "leaks"))


def test_audit_detects_every_defect_type(images, tmp_path, cli):
    train_directory = shutil.copytree(images, tmp_path / "data/train")
    test_directory = tmp_path / "data/test/benign"
    test_directory.mkdir(parents=True)
    Image.open(train_directory / "malignant/synthetic-001/0.png").save(
        test_directory / "resaved.jpg", quality=95
    )
    shutil.copy(
        train_directory / "benign/synthetic-000/0.png",
        train_directory / "benign/synthetic-000/copy.png",
    )
    (test_directory / "synthetic-002").mkdir()
    (train_directory / "benign/synthetic-002/1.png").rename(test_directory / "synthetic-002/1.png")
    (test_directory / "broken.png").write_text("no")

    findings = json.loads(cli("audit", "data", "--json").stdout)
    assert [file["path"] for file in findings["unreadable"]] == ["test/benign/broken.png"]
    assert [group["identical"] for group in findings["duplicates"]] == [False, True]
    (conflict,) = findings["conflicts"]
    assert conflict["ids"] == ["test/benign/resaved.jpg", "train/malignant/synthetic-001/0.png"]
    assert [leak["patient"] for leak in findings["leaks"]] == ["synthetic-001", "synthetic-002"]
    assert "conflicting labels: 1" in cli("audit", "data").stdout


def test_audit_detects_known_label_conflict_in_busi(real_data):
    conflicts = jbc.audit(real_data / "busi")["conflicts"]
    pair = {"benign/benign (433).png", "malignant/malignant (145).png"}
    assert any(pair <= set(group["ids"]) for group in conflicts)


def test_audit_of_data_frame_matches_csv_file(table, table_csv):
    assert jbc.audit(table)["classes"] == jbc.audit(table_csv)["classes"]
