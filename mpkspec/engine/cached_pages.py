"""The pages of the prefix cache: what each holds, how many use it, and which goes next."""

from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Iterable

Name = tuple[int, Hashable]  # a group of layers, and a key that stands for the tokens so far


class CachedPages:
    """A page stays while some table uses it, and then idles for as long as it has a name."""

    def __init__(self) -> None:
        self.pages: dict[Name, int] = {}
        self._names: dict[int, Name] = {}
        self.users: dict[int, int] = {}  # of each page that has any
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def forget(self, name: Name) -> list[int]:
        """Gives the page, if it is now free."""
        if (page := self.pages.pop(name, None)) is None:
            return []
        del self._names[page]
        if page in self.users:
            return []
        del self.idle[page]
        return [page]

    def add(self, name: Name, page: int) -> list[int]:
        """The page has one user. It replaces any other of that name, which is given if free."""
        freed = self.forget(name)
        self.users[page], self._names[page], self.pages[name] = 1, name, page
        return freed

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] = self.users.get(page, 0) + 1
            self.idle.pop(page, None)

    def release(self, pages: Iterable[int]) -> list[int]:
        """Gives those that are now free. The rest will be evicted in this order."""
        freed = []
        for page in pages:
            if others := self.users.pop(page) - 1:
                self.users[page] = others
            elif page in self._names:
                self.idle[page] = None
            else:
                freed.append(page)
        return freed

    def evict(self) -> int:
        (page,) = self.forget(self._names[next(iter(self.idle))])
        return page

    def mend(self, used: Iterable[int], private: Container[int]) -> None:
        """After an interruption. `used` has each shared page as often as tables hold it."""
        self.pages = {
            name: page
            for name, page in self.pages.items()
            if self._names.get(page) == name and page not in private
        }
        self._names = {page: name for name, page in self.pages.items()}
        self.users = dict(Counter(used))
        named = (page for page in (*self.idle, *self._names) if page in self._names)
        self.idle = OrderedDict.fromkeys(page for page in named if page not in self.users)
