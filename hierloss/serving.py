"""A model behind HTTP. It needs the `serve` extra."""

import asyncio
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hierloss._classifier.classifier import Classifier
from hierloss._classifier.decider import APPROXIMATE
from hierloss._classifier.folder import manifest_digest, open_folder
from hierloss._settings import REQUEST_BYTES, REQUEST_ROWS, REQUEST_SECONDS

__all__ = ["create_app"]


class _Query(BaseModel):
    """Either `texts`, or `rows` of the training columns or of features; and `predict`'s options."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    texts: list[str | None] | None = None
    rows: list[dict[str, str | int | float | None]] | list[list[float | None]] | None = None
    precision: float | None = None
    confidence_level: float = 0.9
    min_level: int = 1
    leaves_only: bool = False
    top_k: int = Field(0, le=100)
    within: str | list[str | None] | None = None
    non_answers: list[str] = []
    reason: bool = False


def create_app(
    folder: str | PathLike[str],
    *,
    device: str | None = None,
    max_rows: int = REQUEST_ROWS,
    max_bytes: int = REQUEST_BYTES,
    max_seconds: float = REQUEST_SECONDS,
) -> FastAPI:
    """The application that `hierloss serve` runs: `POST /predict` and `GET /health`.

    Args:
        folder: A model folder.
        device: As for `Classifier.load`.
        max_rows: The most rows in a request.
        max_bytes: The largest body of a request.
        max_seconds: The longest that a body may take to arrive.
    """
    model = Classifier.load(folder, device=device)
    digest = manifest_digest(open_folder(Path(folder).expanduser(), verify=())[0])
    worker = ThreadPoolExecutor(1)  # requests take turns, as one of them keeps all cores busy
    app = FastAPI(title="hierloss", docs_url=None, redoc_url=None)  # those pages load others' scripts

    def reply(status: int, /, **content: Any) -> Response:
        return Response(json.dumps({"model": digest, **content}), status, media_type="application/json")

    async def refuse(request: Request, error: Any) -> Response:
        response = reply(error.status_code, error=error.detail)
        response.headers.update(error.headers or {})
        return response

    app.add_exception_handler(HTTPException, refuse)

    @app.get("/health")
    async def health() -> Response:
        return reply(200, status="ok", max_rows=max_rows, max_bytes=max_bytes)

    body = {"required": True, "content": {"application/json": {"schema": _Query.model_json_schema()}}}

    @app.post("/predict", openapi_extra={"requestBody": body})
    async def predict(request: Request) -> Response:
        try:
            query = _parsed(await asyncio.wait_for(_body(request, max_bytes), max_seconds), max_rows)
        except (TimeoutError, ClientDisconnect):
            error = f"the request did not arrive whole within the limit of {max_seconds:g} seconds"
            raise HTTPException(408, error, {"Connection": "close"}) from None
        answers = asyncio.wrap_future(worker.submit(_answers, model, query))
        left = asyncio.ensure_future(request.receive())  # after the body, only a disconnection can come
        left.add_done_callback(lambda _: answers.cancel())  # which takes it out of the queue
        await asyncio.wait([answers])
        left.cancel()
        return (
            reply(408, error="the client has left") if answers.cancelled() else reply(200, **answers.result())
        )

    return app


async def _body(request: Request, most: int) -> bytearray:
    body = bytearray()
    async for part in request.stream():
        if len(body) + len(part) > most:
            raise HTTPException(
                413, f"the request is larger than the limit of {most:,} bytes; send fewer rows"
            )
        body += part
    return body


def _parsed(body: bytearray, max_rows: int) -> _Query:
    try:
        query = _Query.model_validate_json(body)
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, x['loc']))[:100] or 'the body'}: {x['msg']}" for x in error.errors()[:3]
        )
        raise HTTPException(422, "; ".join(faults)) from None
    if (query.texts is None) == (query.rows is None):
        raise HTTPException(422, 'give either "texts" or "rows", as in {"texts": ["a bakery"]}')
    if (rows := len(query.texts or query.rows or ())) > max_rows:
        raise HTTPException(413, f"{rows:,} rows are more than the limit of {max_rows:,}; send them in parts")
    return query


def _answers(model: Classifier, query: _Query) -> dict[str, Any]:
    inputs: Any = query.texts or query.rows or []
    if query.texts and model.columns.kind != "text":
        raise HTTPException(422, 'this model reads features, not texts; send "rows"')
    if inputs and isinstance(inputs[0], dict):
        if len(set().union(*inputs)) * len(inputs) > 10 * sum(map(len, inputs)) + 10_000:
            raise HTTPException(422, 'the "rows" have mostly different keys; give each the same columns')
        inputs = pd.DataFrame(inputs, dtype=object)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            answers = model.predict(inputs, **query.model_dump(exclude={"texts", "rows"}))
        except (ValueError, TypeError) as error:
            raise HTTPException(422, str(error)) from None
    notes = list(dict.fromkeys(str(x.message) for x in caught or () if x.category is UserWarning))
    notes += [APPROXIMATE] if query.precision and model.decider.approximate else []
    return {"answers": json.loads(answers.to_json(orient="records")), "warnings": notes}
