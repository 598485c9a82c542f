"""The HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from omnisteer.engine.base import BaseEngine
from omnisteer.errors import OmnisteerError
from omnisteer.serving.completion import Completion
from omnisteer.serving.engine_loop import EngineLoop
from omnisteer.serving.errors import CLIENT_DISCONNECTED, ApiError, convert_error
from omnisteer.serving.guard import check_caller, read_body
from omnisteer.serving.limits import Limits
from omnisteer.serving.messages import fetch_media
from omnisteer.serving.model_registry import ServedModelRegistry
from omnisteer.serving.observability import CHAT_PATH, Metrics, RecordingMiddleware
from omnisteer.serving.preprocessing import Preprocessor, check_request_size
from omnisteer.serving.request import parse_request
from omnisteer.serving.responses import build_completion, stream_chunks


def create_app(
    engine: BaseEngine,
    registry: ServedModelRegistry,
    limits: Limits,
    *,
    key: str | None,
    local_names: set[str] | None,
) -> FastAPI:
    """The ASGI app. Its lifespan runs the thread of `engine`. `key` and `local_names` are those of `check_caller`."""
    engine_loop, preprocessor = EngineLoop(engine), Preprocessor(engine, limits)
    metrics, start_time = Metrics(engine_loop), int(time.time())
    capacity = asyncio.Semaphore(limits.max_requests)

    @asynccontextmanager
    async def run_engine(_: FastAPI) -> AsyncIterator[None]:
        event_loop = asyncio.get_running_loop()
        event_loop.set_default_executor(
            ThreadPoolExecutor(limits.max_requests)
        )  # A slow fetch delays no other request.
        engine_loop.start()
        yield
        await event_loop.shutdown_default_executor()  # Its threads may wait for the engine.
        preprocessor.close()
        engine_loop.stop()

    async def authorize(http: Request) -> None:
        check_caller(http, key=key, local_names=local_names)

    async def reserve_capacity() -> AsyncIterator[ExitStack]:
        """Held from before the body is read, which bounds the memory of bodies, until the response has ended."""
        if capacity.locked():
            raise ApiError(
                "The queue is full. Try again soon, or raise the server's --max-queue.", status=429, code="queue_full"
            )
        async with capacity:
            with ExitStack() as stack:
                yield stack

    handled_errors = (OmnisteerError, HTTPException, ClientDisconnect, Exception)
    app = FastAPI(
        openapi_url=None, lifespan=run_engine, exception_handlers=dict.fromkeys(handled_errors, _handle_error)
    )
    app.add_middleware(RecordingMiddleware, metrics=metrics)
    router = APIRouter(dependencies=[Depends(authorize)])

    def describe_model(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": start_time, "owned_by": "omnisteer"}

    @app.get("/health")
    async def check_health() -> Response:
        is_healthy = engine_loop.is_healthy
        return JSONResponse({"status": "ok" if is_healthy else "error"}, 200 if is_healthy else 503)

    @router.get("/metrics")
    async def export_metrics() -> Response:
        return Response(generate_latest(metrics.registry) + engine.export_metrics(), media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(describe_model, registry.list_model_names()))})

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if name not in registry.list_model_names():
            raise registry.build_not_found_error(name)
        return JSONResponse(describe_model(name))

    @router.post(CHAT_PATH)
    async def create_completion(http: Request, stack: Annotated[ExitStack, Depends(reserve_capacity)]) -> Response:
        record = http.state.record
        chat = await asyncio.to_thread(parse_request, await read_body(http, limits))
        check_request_size(chat, limits)
        method = await asyncio.to_thread(registry.select_method, chat)
        record.mode, record.model = method.name, f"{registry.name}:{method.name}"
        conversation = await asyncio.to_thread(fetch_media, chat.messages, registry.access, limits.max_body_bytes)
        requests = await preprocessor.build_requests(chat, method, conversation)
        completion = stack.enter_context(Completion(engine_loop, chat, requests, record))
        stack.callback(asyncio.create_task(_watch_disconnect(http, completion)).cancel)
        deltas = completion.iterate_deltas()
        if not chat.stream:
            return JSONResponse(await build_completion(chat, record, deltas))
        first = await anext(deltas)  # Until the first token, an error has its own status.
        return StreamingResponse(stream_chunks(chat, record, first, deltas), media_type="text/event-stream")

    app.include_router(router)
    return app


async def _watch_disconnect(http: Request, completion: Completion) -> None:
    await http.receive()  # After the body, the only message is the disconnect.
    completion.fail(_build_disconnect_error())


def _build_disconnect_error() -> ApiError:
    return ApiError("The client has disconnected.", status=CLIENT_DISCONNECTED)


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = f"This server has POST {CHAT_PATH}, and GET /v1/models, /health and /metrics."
        error = ApiError(f"{error.detail}. {routes}", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = _build_disconnect_error()
    api_error = convert_error(error)
    return JSONResponse(api_error.to_dict(), api_error.status)
