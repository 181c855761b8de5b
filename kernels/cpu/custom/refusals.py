"""The wording of what a user's kernel cannot do. Each refusal names a line of the user's, and the remedy."""

import linecache
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from numba import types

from hotloop.kernels.cpu.simd.vector import MaskType, VectorType

ALLOCATION = (
    "a kernel cannot allocate. Use a tuple, pass an array in, or ask `launch` for `scratch=` and use `item.scratch`"
)
PRINT = "a kernel cannot print, except in the debug mode: use `@kernel(debug=True)`"
F_STRING = 'a kernel cannot format a string. In the debug mode, print the parts, as in `print("item", item.number)`'
RAISE = "a kernel cannot raise or assert. Check before `launch`, or write a flag to an array and test that afterwards"
NESTED = "a kernel cannot hold a function or a comprehension. Write a loop, or a helper outside it with `@inline`"
IMPORT = "a kernel cannot import. Import outside it"
RECURSION = "an `@inline` helper cannot call itself. Write a loop"
_CONSTANT = "a number that is written out or a global integer, but no argument and no result of arithmetic"
_NO_SHAPE = "A kernel gets only the address of an array: pass its sizes as `int` arguments"
_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "neg": "-",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "invert": "~",
}  # fmt: skip


class Place(NamedTuple):
    file: str
    line: int

    def refusal(self, reason: str) -> TypeError:
        source = linecache.getline(self.file, self.line).strip()
        return TypeError(f"{self.file}:{self.line}: {reason}" + f"\n    {source}" * bool(source))


def undefined(name: str) -> str:
    return f"`{name}` is not defined. docs/primitives.md lists the functions that a kernel can call"


def unusable(name: str, value: Any) -> str:
    """The reason for a global that Numba has no type for."""
    if not callable(value):
        return f"a kernel cannot read `{name}`, a {type(value).__name__}. Make it a number, a tuple or an array"
    if getattr(value, "__module__", None) == "hotloop.kernels.math":
        return f"a kernel cannot call `{name}`, which is for formulas. Make a function of it with `formula`, outside"
    return f"a kernel cannot call `{name}`. Decorate a helper with `@inline`, or use a function of docs/primitives.md"


def operation(name: str) -> str:
    return (
        f"a kernel cannot call `{name}`, which has work items of its own. Call it before or after the launch, share "
        "code through an `@inline` helper, or use `multiply` for a product"
    )


def library_call(symbol: str) -> str:
    """The reason for a call of an outside function, by its C name."""
    if symbol.startswith("NRT_"):
        return ALLOCATION
    if symbol.startswith(("Py", "numba_gil")):
        return "a kernel cannot call Python, as this would. To print, use `@kernel(debug=True)`"
    return f"a kernel cannot call a library, and this needs `{symbol}`. Build it from those of docs/primitives.md"


def store_through(name: str) -> str:
    return f"this may write to `{name}`, which is annotated `Read`. Write to another array, or remove the `Read`"


def wrong_call(name: str, args: Sequence[types.Type], keywords: Sequence[str], failure: str) -> str:
    """The reason for a call or an operator that has no types. `failure` is what the callee itself has said, if any."""
    sign = _SIGNS.get(name.rstrip("_")) or _SIGNS.get(name.removeprefix("i"))
    subject = {"getitem": "indexing", "setitem": "an assignment to an element"}.get(name, f"`{sign or name}`")
    refused = f"{subject} cannot take ({', '.join(str(types.unliteral(arg)) for arg in args)})"
    if keywords:
        return f"`{name}` takes no keyword arguments, got `{keywords[0]}=`. Pass them all by position"
    if name in ("min", "max") and any(isinstance(arg, VectorType) for arg in args):
        return f"{refused}. Use `{name}imum(a, b)` or `lane_{name}(v)`"
    if "literal_value" in failure:
        return f"`{name}` needs sizes that are constants: each {_CONSTANT}"
    if re.search(r"positional argument|Signature mismatch|required argument", failure):
        return f"{refused}, which is the wrong number of arguments. Pass one for each of its parameters"
    if failure:
        return f"{refused}: {failure}"
    if len({arg for arg in args if isinstance(arg, VectorType)}) > 1:
        return f"{refused}. Vectors of different types do not mix: make all with `load` or `splat` from a `Ptr`"
    if name in ("bool", "truth", "not_") and isinstance(args[0], MaskType | VectorType):
        return "`if`, `and`, `or` and `not` cannot take a vector or a mask. Use `where(mask, a, b)`, `&` and `|`"
    if name == "len":
        return f"{refused}. {_NO_SHAPE}"
    if name == "setitem" and isinstance(args[-1], VectorType):
        return f"{refused}. Use `store(x + i, vector)`"
    if name in ("getitem", "setitem"):
        return f"{refused}. A pointer takes one integer, as in `x[i * n + j]`, and holds numbers"
    return f"{refused}. Pass the types that docs/primitives.md, or the helper's definition, gives for it"


def other_error(text: str) -> str:
    """The reason for any other error of Numba's, from its message."""
    if "NRT" in text or "Only accept returning of array" in text:
        return ALLOCATION
    if found := re.search(r"Cannot unify (.*?) and (.*?) for '(.*?)'", text):
        first, second = (re.sub(r"Literal\[(\w+)\]\(.*?\)", r"\1", kind) for kind in found.groups()[:2])
        subject = f"`{found[3]}`" if found[3].isidentifier() else "this value"
        is_register = any(kind.startswith(("Vec", "Tile")) for kind in (first, second))
        remedy = "Start a vector with `splat(x, 0)`, or use two names" if is_register else "Use two names or branches"
        return f"{subject} must keep one type, but it is both {first} and {second}. {remedy}"
    if found := re.search(r"Unknown attribute '(\w+)' of type Ptr", text):
        return f"a pointer has no `{found[1]}`. {_NO_SHAPE}"
    if re.search(r"No conversion from .* to none", text):
        return "a kernel returns nothing. Write its results through a pointer"
    lines = (line.strip() for line in text.splitlines())
    reason = next((line for line in lines if line and not line.startswith("Failed in")), "unknown")
    return f"Numba cannot compile this ({reason[:200].rstrip('.')}). Keep to what docs/primitives.md lists"
