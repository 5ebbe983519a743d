"""An executor with two threads that use half of the cores each, and two-way load balancing."""

import heapq
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import torch


class TwoThreadExecutor:
    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(1)

    def __call__[T](self, function: Callable[[int], T]) -> tuple[T, T]:
        """Run `function(0)` on the calling thread and `function(1)` on the worker thread."""
        thread_count = torch.get_num_threads()

        def run_with_half_threads(index: int) -> T:
            torch.get_num_threads()  # torch initialises the thread count on first use
            torch.set_num_threads(thread_count // 2)
            return function(index)

        future = self.pool.submit(run_with_half_threads, 1)
        try:
            return run_with_half_threads(0), future.result()
        finally:
            wait([future])
            torch.set_num_threads(thread_count)


def partition_costs(costs: Sequence[float]) -> list[int]:
    """Assign 0 or 1 to each of `costs`, so that the two sums are nearly equal.

    Largest differencing (Karmarkar and Karp 1982): the two largest costs go to opposite subsets and
    are replaced by their difference.
    """
    heap, opposite_pairs = sorted((-cost, i) for i, cost in enumerate(costs)), []
    while len(heap) > 1:
        (largest, i), (second_largest, j) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (largest - second_largest, i))
        opposite_pairs.append((i, j))
    assignments = [0] * len(costs)
    for i, j in reversed(opposite_pairs):
        assignments[j] = 1 - assignments[i]
    return assignments
