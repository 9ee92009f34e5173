"""Run the scorer outside the event loop, and schedule concurrent requests fairly."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from jbc.io.frames import clear_thread_cache
from jbc.runtime.library_settings import apply_library_settings
from jbc.serve.request_options import RequestOptions
from jbc.serve.schema import Result
from jbc.serve.scorer import Scorer

T = TypeVar("T")


class ScoringWorker:
    """A thread that scores one case at a time, which bounds memory. JAX still uses all cores.

    Concurrent requests alternate after each case, so a file with many frames does not block other
    requests.
    """

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._lock = asyncio.Lock()

    async def score_file(
        self, request: Request, content: bytes, options: RequestOptions
    ) -> list[Result]:
        """Return the result of each case in the file `content`, which `request` uploaded."""
        try:
            dataset = await self._run_job(request, self._scorer.load_cases, content, options)
            return [
                await self._run_job(
                    request, self._scorer.score_case, dataset, index, options.heat_map
                )
                for index in range(len(dataset.cases))
            ]
        finally:
            self._executor.submit(clear_thread_cache)

    async def _run_job(self, request: Request, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, computed in the worker thread.

        Raise `ClientDisconnect` instead if the client of `request` has disconnected.
        """
        async with self._lock:
            if await request.is_disconnected():
                raise ClientDisconnect
            job = apply_library_settings()(function)
            return await asyncio.wrap_future(self._executor.submit(job, *arguments))
