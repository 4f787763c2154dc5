"""A model, the thread that steps it, and the replies that wait on it.

Replies belong to the event loop, which reads them while the device runs the next pass.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from anygemm.core.errors import DeviceError
from anygemm.llm import Model
from anygemm.server.errors import HttpError, http_error, log
from anygemm.server.replies import Reply

_RETRY_SECONDS = 5
_LONGEST_TURN = 0.005  # seconds for which the stepping thread gives way to the loop


@dataclass(eq=False)
class Job:
    """An admitted request."""

    model: Model
    places: int
    reply: Reply | None = None
    error: HttpError | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def news(self) -> None:
        """Waits until a stream has more to send, or a whole reply is finished."""
        await self.changed.wait()
        self.changed.clear()
        self.check()

    def check(self) -> None:
        if self.error:
            raise self.error


class Service:
    """`load` gives a prepared model. `places` is how many answers may run or wait."""

    def __init__(self, load: Callable[[], Model], places: int) -> None:
        self._load, self._places, self._jobs = load, places, set[Job]()
        self._model: Model | None = load()
        self._is_stopping = False
        self._arrived, self._delivered = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._drive, args=[self._model], name="scheduler")

    @property
    def model(self) -> Model:
        if self._is_stopping:
            raise HttpError(503, "The server is shutting down.")
        if self._model is None:
            raise HttpError(503, "The device failed, and the model is loading again. Retry soon.")
        return self._model

    @property
    def taken(self) -> int:
        return sum(it.places for it in self._jobs)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        """Ends every answer, and takes no more."""
        self._is_stopping = True
        self._fail_all(HttpError(503, "The server is shutting down."))
        self._arrived.set()

    def close(self) -> None:
        self.stop()
        self._thread.join()

    @contextmanager
    def admit(self, places: int) -> Iterator[Job]:
        job = Job(self.model, places)
        if places > self._places:
            raise HttpError(413, f"The server holds {self._places} answers. Ask for fewer at once.")
        if self.taken + places > self._places:
            message = f"The server holds {self._places} answers, and is full. Retry soon."
            raise HttpError(429, message, "rate_limit_exceeded")
        self._jobs.add(job)
        try:
            yield job
        finally:
            self._release(job)

    def run(self, job: Job, reply: Reply) -> None:
        job.check()
        job.reply = reply
        for choice in reply.choices:
            choice.answer.start()
        self._arrived.set()

    def fail(self, job: Job, error: Exception) -> None:
        job.error = job.error or http_error(error)
        job.changed.set()
        self._release(job)
        if isinstance(error, DeviceError) and job.model is self._model:
            log.error("The device failed, so the model is loading again. %s", error)
            self._model = None
            self._fail_all(job.error)
            self._arrived.set()

    def _fail_all(self, error: HttpError) -> None:
        for job in [*self._jobs]:
            self.fail(job, error)

    def _release(self, job: Job) -> None:
        self._jobs.discard(job)
        for choice in job.reply.choices if job.reply else ():
            choice.answer.close()
        self._arrived.set()

    def _deliver(self) -> None:
        for job in [*self._jobs]:
            if (reply := job.reply) is None or job.error:
                continue
            try:
                for choice in reply.choices:
                    choice.poll()
            except Exception as error:
                self.fail(job, error)
                continue
            if reply.is_finished:
                self._release(job)
                job.changed.set()
            elif reply.asked.streams and any(it.has_news for it in reply.choices):
                job.changed.set()
        self._loop.call_soon(self._delivered.set)  # after the tasks that this has woken

    def _give_way(self) -> None:
        """Polling a GPU takes the GIL so often that the loop would run into the next launch."""
        self._delivered.clear()
        self._loop.call_soon_threadsafe(self._deliver)
        self._delivered.wait(_LONGEST_TURN)

    def _drive(self, model: Model | None) -> None:
        while model:
            with model:
                while self._model is model and not self._is_stopping:
                    self._arrived.clear()
                    if not self._step(model):
                        self._loop.call_soon_threadsafe(self._deliver)
                        if self._model is model and not self._is_stopping:
                            self._arrived.wait()
            self._model = model = self._reloaded()

    def _step(self, model: Model) -> bool:
        try:
            return model.scheduler.step(self._give_way)
        except Exception as error:  # a pass's own errors go to its requests
            self._loop.call_soon_threadsafe(self._fail_all, http_error(error))
            return False

    def _reloaded(self) -> Model | None:
        while not self._is_stopping:
            try:
                return self._load()
            except Exception as error:
                log.error("The model cannot be loaded, and will be tried again. %s", error)
                self._arrived.clear()
                if not self._is_stopping:
                    self._arrived.wait(_RETRY_SECONDS)
        return None
