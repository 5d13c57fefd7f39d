"""A client for OpenAI-compatible chat completions: many requests at a time, each with a deadline and retries."""

import asyncio
import json
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aiohttp

from k3lab.errors import UserError

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0  # seconds; the pause doubles with each retry
_WRONG_SETTINGS = (401, 403, 404, 405)

Json = dict[str, Any]


class EndpointError(RuntimeError):
    def __init__(self, message: str, status: int | None = None, retry_after: str = "") -> None:
        super().__init__(message)
        self.status, self.retry_after = status, float(retry_after) if retry_after.isdecimal() else None

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status in (408, 409, 429) or self.status >= 500


class UnreachableError(EndpointError):
    """No connection could be made."""


class Endpoint:
    def __init__(self, url: str, api_key_env: str | None, timeout: float, retries: int, workers: int) -> None:
        self.url = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.timeout, self.retries, self.workers = timeout, retries, workers
        self._key = os.environ.get(api_key_env, "").strip() if api_key_env else ""
        if api_key_env and not self._key:
            raise UserError("api_key_env must name an environment variable that is set, and not hold the key itself")
        self.has_answered = False

    def complete(self, bodies: Sequence[Json]) -> list[Json | EndpointError]:
        """The assistant's message for each request body, with its `finish_reason`, or its last attempt's error.

        An endpoint that has never answered and refuses the key or the address is a mistake in the recipe: UserError.
        """
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as thread:  # A notebook's main thread already runs an event loop.
                answers = thread.submit(asyncio.run, self._complete(bodies)).result()
        else:  # An executor's thread would hold up the exit after Ctrl-C.
            answers = asyncio.run(self._complete(bodies))
        self.has_answered |= any(isinstance(answer, dict) for answer in answers)
        if self.has_answered:
            return answers
        for answer in answers:
            if isinstance(answer, UnreachableError):
                raise UserError(f"the endpoint does not answer: {answer}")
            if isinstance(answer, EndpointError) and answer.status in _WRONG_SETTINGS:
                raise UserError(f"{answer}. Check url, model and api_key_env")
        return answers

    async def _complete(self, bodies: Sequence[Json]) -> list[Json | EndpointError]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        slots = asyncio.Semaphore(self.workers)
        async with aiohttp.ClientSession(
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=self.timeout),
            connector=aiohttp.TCPConnector(limit=self.workers),
        ) as session:
            return await asyncio.gather(*(self._with_retries(session, slots, body) for body in bodies))

    async def _with_retries(
        self, session: aiohttp.ClientSession, slots: asyncio.Semaphore, body: Json
    ) -> Json | EndpointError:
        attempt = 0
        while True:
            try:
                async with slots:
                    return await self._post(session, body)
            except EndpointError as error:
                if attempt == self.retries or not error.may_pass:
                    return error
                pause = FIRST_PAUSE * 2**attempt if error.retry_after is None else error.retry_after
            await asyncio.sleep(min(pause, LONGEST_PAUSE))
            attempt += 1

    async def _post(self, session: aiohttp.ClientSession, body: Json) -> Json:
        try:
            async with session.post(self.url, json=body, allow_redirects=False) as response:
                text = (await response.read()).decode(errors="replace")
        except TimeoutError:
            raise EndpointError(f"{self.url} took more than {self.timeout:g} s") from None
        except aiohttp.ClientConnectorError as error:
            raise UnreachableError(f"{self.url}: {error}") from None
        except aiohttp.ClientError as error:
            raise EndpointError(f"{self.url}: {error}") from None
        excerpt = (text.replace(self._key, "[the key]") if self._key else text)[:300]
        if response.status != 200:
            retry_after = response.headers.get("Retry-After", "")
            raise EndpointError(f"{self.url} answered {response.status}: {excerpt!r}", response.status, retry_after)
        try:
            choice = json.loads(text)["choices"][0]
            return {**choice["message"], "finish_reason": choice.get("finish_reason")}
        except (ValueError, LookupError, TypeError, RecursionError):
            raise EndpointError(f"{self.url} answered with no chat completion: {excerpt!r}") from None
