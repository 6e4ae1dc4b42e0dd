"""The submodules of one use of a class: how each is registered, and how `forward` reaches it.

A step without a label is stored under a number, which no attribute can be. Its owner is then an `nn.Sequential` or an
`nn.ModuleList`, and it is reached by its index there.
"""

import re
from collections.abc import Hashable

from ...ir import Path
from ...ops.code import Call, Setting, is_plain_name
from ...support.folding import counter_of
from .printing import submodule

APPEND, COUNTED, NAMED = "append", "counted", "named"
TENSORS = ("nn.Parameter", "nn.Buffer")


class Member(Call):
    """The statement that registers a module, its last part. One that is COUNTED has its name in two parts before."""

    def __init__(self, kind: str, owner: str, name: str, place: Hashable, *parts: Call | Setting) -> None:
        super().__init__(f"{kind} {owner} {name if kind == NAMED else ''}", *parts)
        self.kind, self.owner, self.name = kind, owner, name
        self.place = self.head if kind == NAMED else (self.head, place)


def is_number(name: str) -> bool:
    return bool(re.fullmatch(r"0|[1-9][0-9]{0,8}", name))


class Members:
    def __init__(self) -> None:
        self.statements: list[Member] = []
        self.holders: dict[Path, Call] = {}  # empty modules that only give the steps under them their names
        self.known: set[Path] = set()
        self.counts: dict[Path, int] = {}  # of the modules in each owner
        self.indices: dict[Path, int] = {}  # of those that are reached by index
        self.irregular: set[Path] = set()  # owners in which a module's name isn't its index

    @property
    def is_sequential(self) -> bool:
        return any(len(path) == 1 for path in self.indices)

    def comes_next(self, path: Path) -> bool:
        return path == (str(self.counts.get((), 0)),)

    def holds(self, path: Path) -> bool:
        """Whether it is a member that can be called, or lies in one."""
        return any(path[:end] in self.known and path[:end] not in self.holders for end in range(1, len(path) + 1))

    def add(self, path: Path, call: Call, place: Hashable, in_loop: bool = False) -> None:
        owner, name = path[:-1], path[-1]
        if owner and owner not in self.known:
            self.holders[owner] = Call("nn.Module")
            self.add(owner, self.holders[owner], owner)
        self.known.add(path)
        index, is_module = self.counts.get(owner, 0), call.head not in TENSORS
        counter = counter_of(name) if is_module and (in_loop or is_number(name)) else None
        if is_module:
            self.counts[owner] = index + 1
        if counter:
            self.indices[path] = index
        if counter != ("", index) and is_module:
            self.irregular.add(owner)
        if owner and (counter or self.holders[owner].head != "nn.Module"):
            self.holders[owner].head = "nn.Sequential" if owner in self.irregular else "nn.ModuleList"
        kind = NAMED if not counter else APPEND if counter == ("", index) else COUNTED
        own = [Setting("prefix", counter[0]), Setting("number", counter[1])] if counter and kind == COUNTED else []
        self.statements.append(Member(kind, self.reach(owner), name, place, *own, call))

    def reach(self, path: Path) -> str:
        text = "self"
        for end, name in enumerate(path, 1):
            if path[:end] in self.indices:
                text += f"[{self.indices[path[:end]]}]"
            else:
                text = f"{text}.{name}" if is_plain_name(name) else submodule((name,), text)
        return text
