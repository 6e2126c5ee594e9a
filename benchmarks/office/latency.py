"""One text at a time: in Python, through ONNX, and through the server under load."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.office.trust import Row, rows_of, trained
from hierloss import Classifier
from hierloss._settings import TEXT_MODEL


def latency(data: Path) -> Iterator[Row]:
    """Medians over texts, for which the systems take turns."""
    import onnxruntime
    from sentence_transformers import SentenceTransformer

    model, texts = _model(data), list(rows_of(data / "naics", "test").text[:300])
    encoder, options = SentenceTransformer(TEXT_MODEL), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with TemporaryDirectory() as folder:
        model.export(file := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(file, options)

    def through_onnx(text: str) -> None:
        tokens = encoder.tokenizer([text], return_token_type_ids=False, return_tensors="np")
        session.run(None, {**tokens, "characters": np.array([list(map(ord, text))])})

    systems: dict[str, Callable[[str], object]] = {
        "sentence-transformers' `encode`": lambda text: encoder.encode([text]),
        "`Classifier.predict`": lambda text: model.predict([text]),
        "ONNX, with its tokenizer": through_onnx,
    }
    times = [[_seconds(system, text) for system in systems.values()] for text in texts]
    medians = np.median(times, 0)
    for name, seconds in zip(systems, medians, strict=True):
        yield {"one text": name, "ms": 1000 * seconds, "ratio": seconds / medians[0]}


def server(data: Path, clients: int = 16, seconds: int = 60) -> Iterator[Row]:
    """`hierloss serve` on loopback. It reads the server's memory from /proc, so it needs Linux."""
    texts = list(rows_of(data / "naics", "test").text)
    with TemporaryDirectory() as folder:
        _model(data).save(Path(folder, "model"))
        command = [sys.executable, "-m", "hierloss", "serve", Path(folder, "model"), "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            port, end = int(process.stdout.readline().split()[-1].rstrip(".")), time.monotonic() + seconds

            def client(number: int) -> list[tuple[int, float]]:
                connection, replies = HTTPConnection("127.0.0.1", port, timeout=30), []
                while (start := time.monotonic()) < end:
                    text = texts[(number + clients * len(replies)) % len(texts)]
                    connection.request("POST", "/predict", json.dumps({"texts": [text], "top_k": 3}))
                    (reply := connection.getresponse()).read()
                    replies.append((reply.status, time.monotonic() - start))
                return replies

            try:
                with ThreadPoolExecutor(clients) as pool:
                    running, memory = pool.map(client, range(clients)), {}
                    for third in (1, 2, 3):
                        time.sleep(seconds / 3)
                        pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
                        memory[f"MB after {third * seconds // 3} s"] = pages * 4096 // 10**6
                    replies = [reply for each in running for reply in each]
            finally:
                process.terminate()
    errors, wait = sum(status != 200 for status, _ in replies), median(wait for _, wait in replies)
    yield {"clients": clients, "requests": len(replies), "errors": errors, "median ms": 1000 * wait, **memory}


def _model(data: Path) -> Classifier:
    return trained(
        data / "naics", rows_of(data / "naics", "train").sample(4000, random_state=0), max_epochs=1
    )


def _seconds(call: Callable[[str], object], text: str) -> float:
    start = time.perf_counter()
    call(text)
    return time.perf_counter() - start
