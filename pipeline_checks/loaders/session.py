"""TensorFlow 1 graphs: iterators and queue runners, read through a session."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from pipeline_checks.loaders.base import Feed, Loader

_JOIN_SECONDS = 2


class _SessionFeed(Feed):
    def __init__(self, batches: Iterator[Any], limit: int | None) -> None:
        self._batches, self._limit = batches, limit

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._batches, self._limit)


class SessionLoader(Loader):
    native = True

    def __init__(
        self, session: Any, fetches: Any, initializer: Any, feed_dict: Any, start: bool
    ) -> None:
        super().__init__(fetches)
        self._session, self._initializer, self._feed_dict = session, initializer, feed_dict
        self._start = start
        self._coordinator: Any = None
        self._threads: list[Any] = []
        self.loop = "stream" if initializer is None else "restart"

    def __iter__(self) -> Iterator[Any]:
        return self.open()

    def length(self) -> int | None:
        return None

    def feed(self, iterator: Iterator[Any], limit: int | None, bundle: bool) -> Feed:
        return _SessionFeed(iterator, limit)

    def open(self) -> Iterator[Any]:
        import tensorflow as tf

        session, fetches = self._session, self.pipeline
        with session.graph.as_default():
            if callable(self._initializer):
                _call(self._initializer, session)
            elif self._initializer is not None:
                session.run(self._initializer, self._feed_dict)
            runners = session.graph.get_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS)
            if self._start and runners and self._coordinator is None:
                self._coordinator = tf.train.Coordinator()
                self._threads = tf.compat.v1.train.start_queue_runners(session, self._coordinator)
        while True:
            try:
                batch = (
                    fetches(session) if callable(fetches) else session.run(fetches, self._feed_dict)
                )
            except tf.errors.OutOfRangeError:
                break
            yield batch
        # A runner that failed closes its queue, which looks just like the end of the data.
        self._stop_runners()

    def _stop_runners(self) -> None:
        if (coordinator := self._coordinator) is not None and self._threads:
            threads, self._threads = self._threads, []
            coordinator.request_stop()
            coordinator.join(threads, _JOIN_SECONDS, ignore_live_threads=True)

    def finish(self) -> None:
        self._stop_runners()


def _call(function: Any, session: Any) -> None:
    function(session) if inspect.signature(function).parameters else function()


def from_session(
    session: Any,
    fetches: Any,
    *,
    initializer: Any = None,
    feed_dict: Any = None,
    start_queue_runners: bool = True,
) -> SessionLoader:
    """A pipeline whose batches are `session.run(fetches)`, until `OutOfRangeError`.

    `fetches` may also be a function from the session to a batch. `initializer` (an op, a list of
    ops or a function) runs at each epoch's start; without one the data is a single stream. Queue
    runners are started, and an error in one is reported instead of the false end that it causes.
    """
    if not (hasattr(session, "run") and hasattr(session, "graph")):
        raise TypeError(f"session is a {type(session).__name__}; pass a tf.compat.v1.Session.")
    return SessionLoader(session, fetches, initializer, feed_dict, start_queue_runners)
