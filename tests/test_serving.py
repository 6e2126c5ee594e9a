"""The HTTP server, and the commands' errors that come before torch is loaded."""

import asyncio
import hashlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pandas as pd
import pytest
from fastapi.testclient import TestClient

from hierloss.serving import create_app
from tests.toy import office_rows


@pytest.fixture(scope="module")
def client(office):
    return TestClient(create_app(office / "run/model", max_rows=5, max_bytes=1000))


def test_it_answers_as_predict_does_and_names_its_model(client, office, coder):
    texts, options = ["dog bark", "", "oak rose"], {"precision": 0.9, "top_k": 2, "reason": True}
    reply = client.post("/predict", json={"texts": texts, **options}).json()
    pd.testing.assert_frame_equal(pd.DataFrame(reply["answers"]), coder.predict(texts, **options))
    digest = hashlib.sha256((office / "run/model/model.json").read_bytes()).hexdigest()
    assert reply["model"] == digest
    assert client.get("/health").json() == {"model": digest, "status": "ok", "max_rows": 5, "max_bytes": 1000}
    rows = {"rows": [{"text": "dog", "in": "02"}], "within": "in", "precision": 0.9}
    reply = client.post("/predict", json=rows).json()
    assert reply["answers"][0]["code"][:2] == "02" and "not calibrated" in reply["warnings"][0]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("{", 422, "Invalid JSON"),
        (b"\xff", 422, "Invalid JSON"),
        ('{"texts": ["\\ud800"]}', 422, "Invalid JSON"),
        ("{}", 422, 'either "texts" or "rows"'),
        ('{"texts": "dog"}', 422, "texts: Input should be a valid array"),
        ('{"texts": [1]}', 422, "texts.0"),
        ('{"texts": [], "precison": 0.9}', 422, "precison"),
        ('{"texts": [], "precision": 95}', 422, "between 0 and 1"),
        ('{"texts": [], "precision": 0.9999}', 422, "cannot be promised"),
        ('{"texts": ["a"], "within": ["77"]}', 422, "'77'"),
        ('{"texts": ["a"], "within": []}', 422, "0 labels for 1 rows"),
        ('{"rows": [{"name": "a"}]}', 422, "no column 'text'"),
        ('{"rows": [[1.5]]}', 422, "expected a text"),
        (json.dumps({"texts": ["a"] * 6}), 413, "limit of 5"),
        (json.dumps({"texts": ["a" * 1000]}), 413, "limit of 1,000 bytes"),
    ],
    ids=range(15),
)
def test_bad_input_gets_a_4xx_that_names_the_cause(client, body, status, cause):
    reply = client.post("/predict", content=body)
    assert (reply.status_code, sorted(reply.json())) == (status, ["error", "model"])
    assert cause in reply.json()["error"]


def test_the_command_serves_many_clients_on_loopback(office, coder):
    command, texts = (
        [sys.executable, "-m", "hierloss", "serve", office / "run/model"],
        office_rows(48, 1).text,
    )
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            *_, host, _, port = server.stdout.readline().split()
            assert host == "127.0.0.1,"
            url = f"http://127.0.0.1:{port.rstrip('.')}/predict"
            with httpx.Client(trust_env=False, timeout=60) as http, ThreadPoolExecutor(16) as pool:
                replies = list(pool.map(lambda text: http.post(url, json={"texts": [text]}).json(), texts))
        finally:
            server.terminate()
    assert [reply["answers"][0]["code"] for reply in replies] == list(coder.predict(texts).code)


def test_a_stalled_upload_is_timed_out_and_a_client_that_left_is_not_answered(office, monkeypatch):
    app, computed, go_on = create_app(office / "run/model", max_seconds=0.05), [], threading.Event()

    def answers(model, query):
        computed.append(query.texts)
        go_on.wait(10)
        return {}

    async def status_of(*messages):
        scope = {"type": "http", "method": "POST", "path": "/predict", "headers": [], "query_string": b""}
        received, sent = asyncio.Queue(), asyncio.Queue()
        for message in messages:
            received.put_nowait(message)
        await app(scope, received.get, sent.put)
        return sent.get_nowait()["status"]

    async def statuses():
        first, second = ({"type": "http.request", "body": b'{"texts": ["%b"]}' % x} for x in (b"a", b"b"))
        stays = asyncio.ensure_future(status_of(first))
        stalled = await status_of(second | {"more_body": True})
        left = await status_of(second, {"type": "http.disconnect"})
        go_on.set()
        return stalled, left, await stays, await status_of(first)

    monkeypatch.setattr("hierloss.serving._answers", answers)
    assert (asyncio.run(statuses()), computed) == ((408, 408, 200, 200), [["a"], ["a"]])


def test_mistakes_are_reported_before_torch_is_loaded(office, tmp_path):
    (tmp_path / "other.csv").write_text("what,level\ndog,1\n")
    model, rows = f"{office}/run/model", f"{office}/archive.csv"
    mistakes = {
        f"predict {model} {rows} -o x.csv --precision 95": "between 0 and 1",
        f"predict {model} {rows} -o x.csv --min-level 3": "height, 2",
        f"predict {model} {rows} -o x.csv --within Sector": "no column 'Sector'",
        f"predict {model} {rows} -o x.csv --summary page": "end it in .html",
        f"predict {model} other.csv -o x.csv": "--text",
        f"predict {model} other.csv -o x.csv --text what": "--prefix",
        f"predict {model} none.csv -o x.csv": "none.csv",
        f"predict {office}/run {rows} -o x.csv": "did you mean",
        f"evaluate {model} {rows} --label Code": "no column 'Code'",
        f"calibrate {model} {rows} -o .": "no part of a model",
        f"review {model} {rows} -o x.xlsx --examples other.csv": "no column 'text'",
        "check other.csv": "no column 'label'",
        "serve nowhere": "not a model folder",
        "export nowhere -o x.onnx": "not a model folder",
        "taxonomy none.csv": "none.csv",
        "train data.train=none.csv": "none.csv",
        "train data.train=other.csv": "no column 'text'",
    }
    script = "import sys; from hierloss._cli import main; "
    script += "[main(x.split()) for x in sys.argv[1:]]; sys.exit('torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, *mistakes], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0
    for error, cause in zip(done.stderr.splitlines(), mistakes.values(), strict=True):
        assert cause in error
