"""A bounded, order-preserving parallel map, from which the pipelines are composed."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import count, islice, takewhile

import psutil

MAX_PENDING_BYTES = 512 << 20


def map_ordered[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int = 1,
    max_pending: int = 2,
    get_bytes: Callable[[Item], int] = lambda item: 0,
) -> Generator[Result]:
    """Yield `function(item)` in order, computed on threads while the caller does other work.

    `items` is iterated in the caller's thread, at most `max_pending` ahead of the results, and
    at most two while their `get_bytes` total more than `MAX_PENDING_BYTES`. If it raises, the
    results of its earlier items are yielded first.
    """
    pending: deque[tuple[Future[Result], int]] = deque()
    executor, iterator = ThreadPoolExecutor(thread_count), iter(items)

    def is_full() -> bool:
        is_large = sum(byte_count for _, byte_count in pending) > MAX_PENDING_BYTES
        return len(pending) >= (min(max_pending, 2) if is_large else max_pending)

    def drain_results() -> Iterator[Result]:
        while pending:
            yield pending.popleft()[0].result()

    try:
        while True:
            try:
                item = next(iterator)
            except StopIteration:
                break
            except Exception:
                yield from drain_results()
                raise
            pending.append((executor.submit(function, item), get_bytes(item)))
            del item
            while pending and (is_full() or pending[0][0].done()):
                yield pending.popleft()[0].result()
        yield from drain_results()
    finally:
        executor.shutdown(cancel_futures=True)


def prefetch[Item](items: Iterator[Item], max_pending: int) -> Generator[Item]:
    """Yield `items`, which are computed on a thread, at most `max_pending` ahead."""
    with closing(map_ordered(lambda _: list(islice(items, 1)), count(), 1, max_pending)) as batches:
        for batch in takewhile(bool, batches):
            yield batch.pop()


def count_cores() -> int:
    """Return the number of cores that this process may run on."""
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
