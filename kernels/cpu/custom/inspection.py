"""Finding what a kernel must not do in its optimised LLVM text: a call of a library, or a store through `Read`.

By then its helpers are inlined and its variables are registers, so a pointer can be followed from where it is loaded.
"""

import re
from collections.abc import Iterator, Mapping

import llvmlite.binding as llvm

from hotloop.kernels.cpu.jit.compiler import LIBC, ROUTINES

from . import refusals
from .refusals import Place

NAME = r'(?:"[^"]*"|[-\w$.]+)'
_VALUE = re.compile(f"%{NAME}")
_DEFINITION = re.compile(rf"\s*(%{NAME}) = (\w+) (.*)")
_CALL = re.compile(rf"\bcall [^@]*@({NAME})\((.*)")
MARKER = re.compile(r"@hotloop_line_(\d+)_([0-9a-f]*)\(")
_PASSING_ON = (
    "bitcast", "extractelement", "extractvalue", "freeze", "insertelement", "insertvalue", "inttoptr", "phi",
    "ptrtoint", "select", "shufflevector",
)  # fmt: skip
_READING = re.compile(r"llvm\.(masked\.(load|gather)|prefetch|assume|umin|umax)|llvm\.x86\..*gather")
# Of the routines that the primitives call, the parameters that are only read.
_READ_BY_ROUTINES = "a", "a_columns", "a_rows", "c_rows", "packed", "source"
# The functions of numbers in C's library, which Python itself has loaded.
_LIBM = re.compile(r"(a?(sin|cos|tan)h?|atan2|cbrt|ceil|erfc|exp2?|floor|fmod|hypot|log(2|10)?|pow|rint|trunc)f?")


def marker(place: Place) -> str:
    """The name of a function whose calls show, in the optimised text, where a line of the user's starts."""
    return f"hotloop_line_{place.line}_{place.file.encode(errors='replace').hex()}"


def call_arguments(text: str) -> list[str]:
    """The arguments in the text after a call's opening parenthesis."""
    found, depth = [""], 0
    for token in re.findall(r'"[^"]*"|.', text):
        depth += (token in ("(", "[", "{", "<")) - (token in (")", "]", "}", ">"))
        if depth < 0:
            break
        if token == "," and not depth:
            found.append("")
        else:
            found[-1] += token
    return found


def _derived(lines: list[str], words: str, number: int) -> set[str]:
    """The values that may point into the array of the kernel's argument with this number."""
    definitions = [found.groups() for found in map(_DEFINITION.match, lines) if found]
    word = re.compile(rf".*\b(i8, ptr {re.escape(words)}, i64 {8 * number}|i64, ptr {re.escape(words)}, i64 {number})$")
    places = {name for name, op, rest in definitions if op == "getelementptr" and word.match(rest)}
    places |= set() if number else {words}
    found = {name for name, op, rest in definitions if op == "load" and places.intersection(_VALUE.findall(rest))}
    sources = {
        name: _VALUE.findall(call_arguments(rest)[1] if op == "getelementptr" else rest)
        for name, op, rest in definitions
        if op == "getelementptr" or op in _PASSING_ON
    }
    while more := {name for name, operands in sources.items() if name not in found and found.intersection(operands)}:
        found |= more
    return found


def _only_reads(module: llvm.ModuleRef, callee: str, position: int) -> bool:
    """Whether a function is known not to write through the parameter at this position."""
    if callee.removeprefix("llvm.").startswith(("memcpy", "memmove")):
        return position == 1
    if callee.startswith("llvm."):
        return _READING.match(callee) is not None
    function = module.get_function(callee)
    if not function.is_declaration:  # a helper that was not inlined, whose attributes LLVM has inferred
        return re.search(r"\bread(only|none)\b", str(list(function.arguments)[position])) is not None
    code = ROUTINES[callee.removeprefix("hotloop_").rpartition("_")[0]].function.__code__
    return code.co_varnames[position] in _READ_BY_ROUTINES


def _may_write(module: llvm.ModuleRef, line: str, pointers: set[str]) -> bool:
    if pointers.isdisjoint(_VALUE.findall(line)):
        return False
    if call := _CALL.search(line):
        return not all(
            pointers.isdisjoint(_VALUE.findall(argument)) or _only_reads(module, call[1].strip('"'), position)
            for position, argument in enumerate(call_arguments(call[2]))
        )
    return re.match(rf"\s*(%{NAME} = )?(store|atomicrmw|cmpxchg|(tail )?call) ", line) is not None


def _outside_functions(module: llvm.ModuleRef, line: str, seen: set[str]) -> Iterator[str]:
    """The library functions that an instruction calls, itself or through helpers."""
    name = call[1].strip('"') if (call := _CALL.search(line)) else None
    if name is None or name in seen or name in LIBC or name.startswith(("llvm.", "hotloop_")) or _LIBM.fullmatch(name):
        return
    seen.add(name)
    if (function := module.get_function(name)).is_declaration:
        yield name
    for inner in str(function).splitlines():
        yield from _outside_functions(module, inner, seen)


def first_fault(module: llvm.ModuleRef, symbol: str, read: Mapping[int, str]) -> tuple[str, Place | None] | None:
    """The reason to refuse the kernel `symbol`, if any, and the last marked line before that.

    `read` has the names of its `Read` parameters, by their numbers.
    """
    function = module.get_function(symbol)
    lines, words = str(function).splitlines(), _VALUE.findall(str(next(iter(function.arguments))))[-1]
    pointers = {name: _derived(lines, words, number) for number, name in read.items()}
    place, seen = None, set[str]()
    for line in lines:
        if marked := MARKER.search(line):
            place = Place(bytes.fromhex(marked[2]).decode(), int(marked[1]))
        elif outside := next(_outside_functions(module, line, seen), None):
            return refusals.library_call(outside), place
        elif written := next((name for name, values in pointers.items() if _may_write(module, line, values)), None):
            return refusals.store_through(written), place
    return None
