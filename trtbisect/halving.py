"""The order in which to delete things: in chunks of halving size."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def halving_chunks(present: Callable[[], Sequence[Item]]) -> Iterator[list[list[Item]]]:
    """The chunks of each round, down to single items. `present` lists what the rounds before have left."""
    size = len(present())
    while size:
        items = list(present())
        size = max(1, (min(size, len(items)) + 1) // 2)
        yield [items[at : at + size] for at in range(0, len(items), size)]
        if size == 1:
            return
