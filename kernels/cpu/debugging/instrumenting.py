"""Putting a check before each access to memory in LLVM's text. Working there, it needs to know none of the primitives.

A user's functions come here before they are optimised, since the optimiser drops accesses and moves them between lines.
"""

import itertools
import re

from hotloop.kernels.cpu.custom.inspection import NAME, call_arguments
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE

from . import watch

_VALUE = f"%{NAME}"
_POINTER = rf"ptr (?P<pointer>{_VALUE})"
_TAIL = r"(?: syncscope\S*)?(?: [a-z_]+)?(?:, align \d+)?(?:, !.*)?$"
_QUALIFIERS = "(?:atomic |volatile |weak )*"
# The instructions that access one value, and whether they write. `typed` starts with that value's type.
_ACCESSES = [
    (re.compile(rf"\s*{_VALUE} = load {_QUALIFIERS}(?P<typed>.*), {_POINTER}{_TAIL}"), False),
    (re.compile(rf"\s*store {_QUALIFIERS}(?P<typed>.*), {_POINTER}{_TAIL}"), True),
    (re.compile(rf"\s*{_VALUE} = (?:cmpxchg|atomicrmw) {_QUALIFIERS}(?:\w+ )?{_POINTER}, (?P<typed>.*)"), True),
]
_MASKED = re.compile(r".*\bcall .*@llvm\.masked\.(load|store)\.v(\d+)[a-z]+(\d+)\.p0\(")
_BLOCK = re.compile(r".*\bcall .*@llvm\.mem(cpy|move|set)\.[\w.]+\(")
_UNCHECKABLE = re.compile(r"\bcall .*@(llvm\.[\w.]*(?:gather|scatter|expandload|compressstore|maskload|maskstore))")
_NULL_TEST = re.compile(rf"(\s*{_VALUE} = icmp (?:eq|ne)) ptr (?:null, ({_VALUE})|({_VALUE}), null)")
_ON_STACK = re.compile(rf"\s*({_VALUE}) = (?:alloca |(?:bitcast|getelementptr) .*?\bptr ({_VALUE}))")


def _leading_type(text: str) -> str:
    depth = 0
    for end, character in enumerate(text):
        depth += (character in "<[{") - (character in ">]}")
        if character == " " and not depth:
            return text[:end]
    return text


class _Rewriter:
    """Copies a module's lines, with the checks added."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names = (f"%debug.{number}" for number in itertools.count())
        self._on_stack: set[str] = set()
        self._check = f"call ptr inttoptr (i64 {watch.ACCESS.address(ANY_DTYPE)} to ptr)"

    def _emit(self, instruction: str) -> str:
        self.lines.append(f"  {(name := next(self._names))} = {instruction}")
        return name

    def _checked(self, pointer: str, size: str, is_write: bool) -> str:
        """The pointer to use for an access of `size` bytes."""
        if pointer in self._on_stack:
            return pointer
        return self._emit(f"{self._check}(i64 {watch.STATE}, ptr {pointer}, i64 {size}, i64 {int(is_write)})")

    def _checked_argument(self, argument: str, size: str, is_write: bool) -> str:
        found = re.search(f"{_VALUE}$", argument)
        return argument[: found.start()] + self._checked(found[0], size, is_write) if found else argument

    def _call(self, start: str, line: str, arguments: list[str]) -> str:
        """The call in a line, with other arguments."""
        return start + ",".join(arguments) + line[len(start) + len(",".join(call_arguments(line[len(start) :]))) :]

    def _masked(self, found: re.Match[str], line: str) -> str:
        """A masked access counts up to its last active lane."""
        arguments, is_write, lanes = call_arguments(line[found.end() :]), found[1] == "store", found[2]
        mask = self._emit(f"bitcast {arguments[-1 if is_write else -2]} to i{lanes}")
        mask = self._emit(f"zext i{lanes} {mask} to i256")
        unused = self._emit(f"call i256 @llvm.ctlz.i256(i256 {mask}, i1 false)")
        count = self._emit(f"sub i64 256, {self._emit(f'trunc i256 {unused} to i64')}")
        size = self._emit(f"mul i64 {count}, {int(found[3]) // 8}")
        arguments[is_write] = self._checked_argument(arguments[is_write], size, is_write)
        return self._call(found[0], line, arguments)

    def _block(self, found: re.Match[str], line: str) -> str:
        """A copy or a fill may be longer than the spare memory, so its length is 0 once the launch has stopped."""
        arguments = call_arguments(line[found.end() :])
        kind, *_, length = arguments[2].split()
        size = length if kind == "i64" else self._emit(f"zext {kind} {length} to i64")
        for position in (0,) if found[1] == "set" else (1, 0):
            arguments[position] = self._checked_argument(arguments[position], size, position == 0)
        stopped = self._emit(f"load i64, ptr inttoptr (i64 {watch.STATE + 8 * watch.STOPPED} to ptr)")
        is_running = self._emit(f"icmp eq i64 {stopped}, 0")
        arguments[2] = f"{kind} " + self._emit(f"select i1 {is_running}, {kind} {length}, {kind} 0")
        return self._call(found[0], line, arguments)

    def rewritten(self, line: str) -> str:
        """A line's replacement. What must precede it is added to `lines`."""
        if line.startswith("define"):
            self._on_stack = {"%retptr", "%excinfo"}  # Numba's pointers to a function's results
        elif found := _ON_STACK.match(line):
            if found[2] is None or found[2] in self._on_stack:
                self._on_stack.add(found[1])
        elif found := _NULL_TEST.match(line):  # None has a tag too, so that an error can name its parameter
            address = self._emit(f"ptrtoint ptr {found[2] or found[3]} to i{watch.ADDRESS_BITS}")
            return f"{found[1]} i{watch.ADDRESS_BITS} {address}, 0"
        elif found := _MASKED.match(line):
            return self._masked(found, line)
        elif found := _BLOCK.match(line):
            return self._block(found, line)
        elif found := _UNCHECKABLE.search(line):
            raise TypeError(f"the debug mode cannot check `{found[1]}`. Use the loads and stores of docs/primitives.md")
        for pattern, is_write in _ACCESSES:
            if found := pattern.match(line):
                size = f"ptrtoint (ptr getelementptr ({_leading_type(found['typed'])}, ptr null, i32 1) to i64)"
                pointer = self._checked(found["pointer"], size, is_write)
                return line[: found.start("pointer")] + pointer + line[found.end("pointer") :]
        return line


def instrumented(text: str) -> str:
    """A module's text, in which each access goes through `watch.ACCESS`."""
    rewriter = _Rewriter()
    for line in text.splitlines():
        rewriter.lines.append(rewriter.rewritten(line))
    return "\n".join(rewriter.lines)
