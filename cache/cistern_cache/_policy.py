"""Which extent to evict."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Lru(Generic[Item]):
    """Evicts what was used longest ago."""

    def __init__(self) -> None:
        self._order: OrderedDict[Item, None] = OrderedDict()
        self.touch = self._order.move_to_end

    def admit(self, item: Item) -> None:
        self._order[item] = None

    def remove(self, item: Item) -> None:
        del self._order[item]

    def victim(self) -> Item:
        return next(iter(self._order))
