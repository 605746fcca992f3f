import gzip
import json
import os

import jsonschema
import pytest

import tunekit
from tests.support import DATA, ROOT
from tunekit.store import files
from tunekit.store.study import schema

SAMPLE = DATA / "study-v1.json"
TEXT = SAMPLE.read_text()


def altered(**changes):
    return json.dumps(json.loads(TEXT) | changes).encode()


def test_format_1_opens_whole():
    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return len(old) == len(new) and all(map(within, old, new))
        return old == new

    assert within(json.loads(TEXT), json.loads(tunekit.load(SAMPLE).to_json()))


def test_the_published_schema_is_current():
    assert json.loads((ROOT / "docs" / "study.schema.json").read_text()) == json.loads(
        json.dumps(schema())
    )


def test_the_schema_accepts_a_study_and_refuses_a_broken_one():
    jsonschema.validate(json.loads(TEXT), schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(json.loads(altered(source="guessed")), schema())


def test_only_the_required_keys_are_needed(tmp_path):
    document = {
        "schema_version": 1,
        "kernel": "gemm",
        "problem": {"shape": [8, 8, 8], "dtype": "bfloat16", "options": {"layout": "nt"}},
        "device": {"name": "h100-sxm"},
        "versions": {},
        "source": "measured",
        "best": {"config": {"num_warps": 8}, "time_us": 177},
        "trials": [{"config": {}, "status": "ok", "time_us": 177.6, "resources": {}}],
    }
    (tmp_path / "s.json").write_text(json.dumps(document))
    assert tunekit.load(tmp_path / "s.json").best.config == {"num_warps": 8}


GOOD = {
    "bom": b"\xef\xbb\xbf" + TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "decimal-points": TEXT.replace('"registers": 255', '"registers": 255.0').encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "unknown-keys": TEXT.replace('"status"', '"note": {"a": [1]}, "status"').encode(),
    "brackets-in-text": altered(note=["\\", '"' + "[" * 100]),
}


@pytest.mark.parametrize("name", GOOD)
def test_harmless_variants_load(tmp_path, name):
    (tmp_path / "s.json").write_bytes(GOOD[name])
    assert tunekit.load(tmp_path / "s.json") == tunekit.load(SAMPLE)


BAD = {
    "truncated": (lambda: TEXT[:500].encode(), "truncated"),
    "empty": (lambda: b"", "empty"),
    "binary": (lambda: b"\x80\x04\x95 pickle", "not a JSON file"),
    "foreign": (lambda: b'{"results": []}', "not a tunekit study"),
    "foreign-versioned": (lambda: b'{"schema_version": "1.0.0"}', "not a valid tunekit study"),
    "list": (lambda: b"[1]", "not a tunekit study"),
    "newer": (lambda: altered(schema_version=2), "schema_version 2 is newer"),
    "nan": (lambda: altered(extra=float("nan")), "not valid JSON"),
    "overflow": (lambda: b'{"a": 1e999}', "out of range"),
    "negative": (lambda: altered(best={"config": {}, "time_us": -1}), r"best\.time_us"),
    "nested-config": (lambda: altered(best={"config": {"a": []}, "time_us": 1}), r"best\.config"),
    "timeless": (lambda: altered(trials=[{"config": {}, "status": "ok"}]), r"trials\[0\]"),
    "deep": (lambda: b"[" * 100_000, "nested more than 32"),
    "deep-key": (lambda: b'{"a":' * 100_000, "nested more than 32"),
    "huge": (lambda: b" " * (files.MAX_BYTES + 1), "larger than 64 MiB"),
    "gzip-bomb": (lambda: gzip.compress(b" " * 2**24, 1) * 200, "larger than 64 MiB"),
    "gzip-cut": (lambda: gzip.compress(TEXT.encode())[:200], "gzip stream is truncated"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_named_with_the_cause(tmp_path, name):
    content, cause = BAD[name]
    (tmp_path / "mine.json").write_bytes(content())
    with pytest.raises(tunekit.InputError, match=rf"mine\.json: .*{cause}"):
        tunekit.load(tmp_path / "mine.json")


@pytest.mark.parametrize("name", ["absent.json", "."])
def test_what_is_not_a_file(tmp_path, name):
    with pytest.raises(tunekit.InputError, match="cannot be read"):
        tunekit.load(tmp_path / name)


@pytest.mark.parametrize("name", ["a/b/s.json", "s.json.gz"])
def test_saving_round_trips(tmp_path, name):
    study = tunekit.load(SAMPLE)
    assert tunekit.load(study.save(tmp_path / name)) == study


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "s.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tunekit.TunekitError, match="No space left"):
        tunekit.load(SAMPLE).save(tmp_path / "s.json")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"s.json": "old"}


def test_a_link_stays_a_link_and_a_pipe_is_refused(tmp_path):
    study = tunekit.load(SAMPLE)
    (tmp_path / "link").symlink_to("real.json")
    study.save(tmp_path / "link")
    assert tunekit.load(tmp_path / "real.json") == study
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(tunekit.InputError, match="not a regular file"):
        study.save(tmp_path / "pipe")


@pytest.mark.parametrize("device", ["h100-sxm", "h200"])
def test_the_shipped_winners_are_those_of_the_committed_studies(device):
    from tunekit.store import winners

    paths = sorted((ROOT / "studies" / device).glob("*.json"))
    assert paths
    assert winners.shipped(device) == tuple(winners.Winner.of(tunekit.load(p)) for p in paths)
