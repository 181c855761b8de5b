"""The instructions that the kernels write themselves. Those for the tensor cores are in `tensor_cores`.

A kernel is Numba code that holds the outer loops and the barriers. What it does between them is written in `@unrolled`
functions: plain Python that runs once, while the kernel is compiled, on `Value`s which emit LLVM instructions. So a
Python loop is unrolled, a tuple lives in registers, a closure's variable is a constant, and a number takes the type of
the value beside it, where Numba would widen float32 to float64 and int32 to int64. `choose`, `when` and `loop` are the
branches and loops that remain at run time.

A product is never fused with a sum unless it is written as `fma`. A pointer to 16-bit reals is read as float32, and
rounds what is written through it.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

from llvmlite import ir

from .toolkit import intrinsic, types

Tree: TypeAlias = Any  # a Value, or tuples of them
I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
BF16, F16 = I16, ir.ArrayType(I16, 1)  # only pointed to; any two types of this size would tell the pointers apart
PTX_HALVES = {BF16: "bf16", F16: "f16"}
NUMBA_HALVES = {"bfloat16": types.uint16, "float16": types.UniTuple(types.uint16, 1)}
_NUMBA = {I1: types.boolean, I8: types.uint8, I32: types.int32, I64: types.int64}
_NUMBA |= {F32: types.float32, F64: types.float64, BF16: NUMBA_HALVES["bfloat16"], F16: NUMBA_HALVES["float16"]}
_LLVM = {numba: llvm for llvm, numba in _NUMBA.items()}
_builders: list[ir.IRBuilder] = []  # Numba compiles one function at a time


def _b() -> ir.IRBuilder:
    return _builders[-1]


def _call(name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    module = _b().module
    known = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, [a.type for a in args]), name)
    return _b().call(known, args)


def assembly(text: str, constraints: str, result: ir.Type, *args: "Value") -> "Value":
    """Inline PTX, which stays in order with other such code. What a warp runs together moves into no branch."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    call = _b().asm(kind, text, constraints, [arg.ir for arg in args], side_effect=True)
    if ".sync" in text:
        call.attributes.add("convergent")
    return Value(call)


def _arithmetic(on_ints: str, on_reals: str | None, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def operation(a: Any, b: Any) -> "Value":
        x, y = _alike(b, a) if swapped else _alike(a, b)
        if x.type not in (F32, F64):
            return Value(getattr(_b(), on_ints)(x, y))
        if on_reals == "fmul":
            return Value(_call(f"llvm.nvvm.mul.rn.{'f' if x.type == F32 else 'd'}", x.type, x, y))
        return Value(getattr(_b(), on_reals or f"{on_ints} of reals")(x, y))

    return operation


def _comparison(symbol: str) -> Any:
    def compare(a: Any, b: Any) -> "Value":
        x, y = _alike(a, b)
        reals = _b().fcmp_unordered if symbol == "!=" else _b().fcmp_ordered
        return Value((reals if x.type in (F32, F64) else _b().icmp_signed)(symbol, x, y))

    return compare


class Value:
    """A real, an integer, a truth value or a pointer. `//`, `%` and `>>` are for integers that are not negative."""

    def __init__(self, value: ir.Value) -> None:
        self.ir, self.type = value, value.type

    def __add__(self, other: Any) -> "Value":
        if isinstance(self.type, ir.PointerType):
            return Value(_b().gep(self.ir, [cast(other, I64).ir]))
        return _arithmetic("add", "fadd")(self, other)

    __radd__ = __add__
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", True)
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv", None), _arithmetic("udiv", None, True)
    __mod__ = _arithmetic("urem", None)
    __lshift__, __rlshift__ = _arithmetic("shl", None), _arithmetic("shl", None, True)
    __rshift__ = _arithmetic("lshr", None)
    __and__, __or__, __xor__ = _arithmetic("and_", None), _arithmetic("or_", None), _arithmetic("xor", None)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> "Value":
        return (-0.0 if self.type in (F32, F64) else 0) - self

    def __invert__(self) -> "Value":
        return Value(_b().not_(self.ir))

    def __abs__(self) -> "Value":
        return library("fabs", self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a value is not known while the kernel is compiled: use where, when or choose")

    def __getitem__(self, offset: Any) -> "Value":
        if (kind := self.type.pointee) in PTX_HALVES:
            return _widened(reinterpreted(self + offset, I16.as_pointer()).raw(), kind)
        return (self + offset).raw()

    def __setitem__(self, offset: Any, value: Any) -> None:
        value, place = cast(value, self.zero.type), self + offset
        if (kind := self.type.pointee) in PTX_HALVES:
            value, place = cast(rounded_pair(value, value, kind), I16), reinterpreted(place, I16.as_pointer())
        _b().store(value.ir, place.ir)

    def raw(self) -> "Value":
        """What a pointer points to, as it is stored."""
        return Value(_b().load(self.ir))

    def fields(self) -> tuple["Value", ...]:
        """The parts of a struct, in which PTX gives several results."""
        return tuple(Value(_b().extract_value(self.ir, i)) for i in range(len(self.type)))

    @property
    def zero(self) -> "Value":
        """0 in this value's type, or in the type that is read through it."""
        kind = getattr(self.type, "pointee", self.type)
        return cast(0, F32 if kind in PTX_HALVES else kind)

    @property
    def present(self) -> "Value":
        """Whether a pointer is not null."""
        return Value(_b().ptrtoint(self.ir, I64)) != 0


def cast(x: Any, kind: ir.Type) -> Value:
    """A number, a truth value or an integer as another type. A real keeps its own."""
    if not isinstance(x, Value):
        return Value(ir.Constant(kind, float(x) if kind in (F32, F64) else int(x)))
    if x.type == kind:
        return x
    if not isinstance(x.type, ir.IntType):
        raise TypeError(f"a {x.type} cannot become a {kind}")
    unsigned = x.type.width <= 8
    if kind in (F32, F64):
        return Value((_b().uitofp if unsigned else _b().sitofp)(x.ir, kind))
    return Value((_b().trunc if kind.width < x.type.width else _b().zext if unsigned else _b().sext)(x.ir, kind))


def i32(x: Any) -> Value:
    return cast(x, I32)


def reinterpreted(x: Value, kind: ir.Type) -> Value:
    return Value(_b().bitcast(x.ir, kind))


def bits_of(x: Value) -> Value:
    """A real's bits, as an integer of its size."""
    return reinterpreted(x, I32 if x.type == F32 else I64)


def held(x: Value) -> Value:
    """An integer that is computed here and kept in a register. LLVM might else redo a part of that in a later loop."""
    register = "=r,r" if x.type == I32 else "=l,l"
    return assembly(f"mov.b{x.type.width} $0,$1;", register, x.type, x)


def _widened(bits: Value, half: ir.Type) -> Value:
    return reinterpreted(i32(bits) << 16, F32) if half == BF16 else assembly("cvt.f32.f16 $0,$1;", "=f,h", F32, bits)


def widened_pair(word: Value, half: ir.Type) -> tuple[Value, Value]:
    """The lower and the upper 16-bit real of a word, as float32."""
    if half == BF16:
        return reinterpreted(word << 16, F32), reinterpreted(word & -(1 << 16), F32)
    return _widened(cast(word, I16), half), _widened(cast(word >> 16, I16), half)


def rounded_pair(lower: Value, upper: Value, half: ir.Type) -> Value:
    """The word of two float32, each rounded to the nearest even 16-bit real."""
    return assembly(f"cvt.rn.{PTX_HALVES[half]}x2.f32 $0,$1,$2;", "=r,f,f", I32, upper, lower)


def _alike(*values: Any) -> list[ir.Value]:
    kinds = [value.type for value in values if isinstance(value, Value)]
    kind = max(kinds, key=lambda kind: getattr(kind, "width", 99))
    return [cast(value, kind).ir for value in values]


def where(condition: Value, a: Any, b: Any) -> Value:
    return Value(_b().select(condition.ir, *_alike(a, b)))


def at_least(x: Any, bound: Any) -> Value:
    """The larger of x and the bound. A NaN x is kept."""
    return where(bound > x, bound, x)


def at_most(x: Any, bound: Any) -> Value:
    return where(bound < x, bound, x)


def below(x: Value, size: Any) -> Value:
    """`0 <= x < size`, in one comparison."""
    return Value(_b().icmp_unsigned("<", *_alike(x, size)))


def high_product(a: Value, b: Value) -> Value:
    """The upper half of the product of two unsigned integers."""
    return Value(_call(f"llvm.nvvm.mulhi.{'ui' if a.type == I32 else 'ull'}", a.type, a.ir, b.ir))


def library(name: str, *args: Any) -> Value:
    """A function of reals from NVIDIA's libdevice."""
    values = _alike(*args)
    return Value(_call(f"__nv_{name}{'f' * (values[0].type == F32)}", values[0].type, *values))


def quick_exp2(x: Value) -> Value:
    """`2 ** x` of a float32 in one instruction. It errs by two units in the last place, and gives no subnormals."""
    return Value(_call("llvm.nvvm.ex2.approx.ftz.f", F32, x.ir))


def fma(a: Any, b: Any, c: Any) -> Value:
    values = _alike(a, b, c)
    return Value(_call(f"llvm.fma.f{32 if values[0].type == F32 else 64}", values[0].type, *values))


# Branches and loops.


def _leaves(tree: Tree) -> list[Value]:
    return [] if tree is None else [v for part in tree for v in _leaves(part)] if isinstance(tree, tuple) else [tree]


def _rebuilt(like: Tree, leaves: Iterator[Any]) -> Tree:
    if isinstance(like, tuple):
        return getattr(like, "_make", tuple)([_rebuilt(part, leaves) for part in like])
    return None if like is None else next(leaves)


def _phi(value: Value, block: ir.Block) -> Value:
    phi = _b().phi(value.type)
    phi.add_incoming(value.ir, block)
    return Value(phi)


def choose(condition: Value, then: Callable[[], Tree], otherwise: Callable[[], Tree]) -> Tree:
    """A branch at run time. It gives the result of the function that ran."""
    ends = []
    with _b().if_else(condition.ir) as branches:
        for branch, function in zip(branches, (then, otherwise), strict=True):
            with branch:
                ends.append((function(), _b().block))
    (first, here), (second, there) = ends
    merged = [_phi(value, here) for value in _leaves(first)]
    for phi, value in zip(merged, _leaves(second), strict=True):
        phi.ir.add_incoming(cast(value, phi.type).ir, there)
    return _rebuilt(first, iter(merged))


def when(condition: Value, then: Callable[[], Tree], default: Tree = None) -> Tree:
    return choose(condition, then, lambda: default)


def loop(start: Value, stop: Any, step: Any, body: Callable[[Value, Tree], Tree], state: Tree = None) -> Tree:
    """`for i in range(start, stop, step): state = body(i, state)`, for a positive step."""
    builder, before = _b(), _b().block
    test, work, end = (builder.append_basic_block(name) for name in ("test", "work", "end"))
    builder.branch(test)
    builder.position_at_end(test)
    i, *carried = (_phi(value, before) for value in (start, *_leaves(state)))
    builder.cbranch((i < stop).ir, work, end)
    builder.position_at_end(work)
    following = [*_leaves(body(i, state := _rebuilt(state, iter(carried)))), cast(i + step, i.type)]
    for phi, value in zip([*carried, i], following, strict=True):
        phi.ir.add_incoming(value.ir, builder.block)
    builder.branch(test)
    builder.position_at_end(end)
    return state


# Memory. A quad is a tuple of four neighbouring elements.

Quad: TypeAlias = tuple[Value, ...]


def _vectors(pointer: Value) -> list[ir.Value]:
    """Pointers to the 128-bit parts of a quad, or to the two words of a 16-bit one."""
    if (element := pointer.type.pointee) in PTX_HALVES:
        return [_b().bitcast(pointer.ir, ir.VectorType(I32, 2).as_pointer())]
    lanes = 2 if element in (F64, I64) else 4
    return [_b().bitcast((pointer + i).ir, ir.VectorType(element, lanes).as_pointer()) for i in range(0, 4, lanes)]


def _alignment(pointer: Value) -> int:
    return 8 if pointer.type.pointee in PTX_HALVES else 16


def is_aligned(pointer: Value, size: int) -> Value:
    """Whether an address is a multiple of so many bytes."""
    return i32(Value(_b().ptrtoint(pointer.ir, I64))) & size - 1 == 0


def load_aligned(pointer: Value) -> Quad:
    parts = [_b().load(address, align=_alignment(pointer)) for address in _vectors(pointer)]
    values = [Value(_b().extract_element(part, I32(i))) for part in parts for i in range(part.type.count)]
    if (kind := pointer.type.pointee) in PTX_HALVES:
        return tuple(value for word in values for value in widened_pair(word, kind))
    return tuple(values)


def store_aligned(pointer: Value, quad: Quad) -> None:
    if (kind := pointer.type.pointee) in PTX_HALVES:
        quad = rounded_pair(quad[0], quad[1], kind), rounded_pair(quad[2], quad[3], kind)
    values = iter(quad)
    for address in _vectors(pointer):
        vector = ir.Constant(address.type.pointee, ir.Undefined)
        for i in range(vector.type.count):
            vector = _b().insert_element(vector, next(values).ir, I32(i))
        _b().store(vector, address, align=_alignment(pointer))


def _is_whole(pointer: Value, step: Any, count: Value) -> Value:
    aligned = is_aligned(pointer, _alignment(pointer)) & (count >= 4)
    return aligned & (step == 1) if isinstance(step, Value) else aligned


def load_quad(pointer: Value, step: Any, count: Value) -> Quad:
    """Up to four elements, `step` apart, and zeros for the rest; at once where they allow it. A constant step is 1."""

    def singly() -> Quad:
        return tuple(when(count > i, functools.partial(pointer.__getitem__, step * i), pointer.zero) for i in range(4))

    return choose(_is_whole(pointer, step, count), lambda: load_aligned(pointer), singly)


def store_quad(pointer: Value, step: Any, count: Value, quad: Quad) -> None:
    def singly() -> None:
        for i, value in enumerate(quad):
            when(count > i, functools.partial(pointer.__setitem__, step * i, value))

    choose(_is_whole(pointer, step, count), lambda: store_aligned(pointer, quad), singly)


def as_bytes(pointer: Value) -> Value:
    return reinterpreted(pointer, I8.as_pointer())


def shared(like: Value) -> Value:
    """The start of the block's shared memory, whose size the launch gives, as a pointer to what `like` is read as."""
    module, name = _b().module, "hotloop_shared"
    if (memory := module.globals.get(name)) is None:
        memory = ir.GlobalVariable(module, ir.ArrayType(I8, 0), name, addrspace=3)
        memory.linkage, memory.align = "external", 128
    return Value(_b().bitcast(_b().addrspacecast(memory, memory.value_type.as_pointer()), like.zero.type.as_pointer()))


def shared_address(pointer: Value) -> Value:
    """A pointer into shared memory as the 32-bit address that PTX takes."""
    within = _b().addrspacecast(as_bytes(pointer).ir, I8.as_pointer(3))
    return i32(Value(_b().ptrtoint(within, I64)))


# Between threads.


def barrier() -> None:
    _call("llvm.nvvm.barrier0", ir.VoidType())


def exchanged(x: Value, distance: int) -> Value:
    """The real x of the lane whose number is this one's xor `distance`. The whole warp must call it."""
    kind = ir.VectorType(I32, 1 + (x.type == F64))
    words = _b().bitcast(x.ir, kind)
    for i in map(I32, range(kind.count)):
        word = _b().extract_element(words, i)
        arguments = I32(-1), I32(3), word, I32(distance), I32(31)  # all lanes, in the butterfly mode
        found = _call("llvm.nvvm.shfl.sync.i32", ir.LiteralStructType([I32, I1]), *arguments)
        words = _b().insert_element(words, _b().extract_value(found, 0), i)
    return Value(_b().bitcast(words, x.type))


# To and from Numba.


@contextlib.contextmanager
def _emitting(builder: ir.IRBuilder) -> Iterator[None]:
    _builders.append(builder)
    try:
        yield
    finally:
        _builders.pop()


def _unpacked(kind: Any, value: ir.Value | None) -> Tree:
    """A Numba value as a tree of `Value`s. Without one, the leaves are undefined values of the right types."""
    if isinstance(kind, types.BaseTuple):
        parts = [
            _unpacked(part, None if value is None else _b().extract_value(value, i)) for i, part in enumerate(kind)
        ]
        return getattr(getattr(kind, "instance_class", None), "_make", tuple)(parts)
    llvm = _LLVM[kind.dtype].as_pointer() if isinstance(kind, types.CPointer) else _LLVM[types.unliteral(kind)]
    return Value(ir.Constant(llvm, ir.Undefined) if value is None else value)


def _numba_type(tree: Tree) -> Any:
    if isinstance(tree, tuple):
        return types.BaseTuple.from_types([*map(_numba_type, tree)], type(tree))
    if tree is None:
        return types.void
    return types.CPointer(_NUMBA[tree.type.pointee]) if isinstance(tree.type, ir.PointerType) else _NUMBA[tree.type]


def _packed(context: Any, tree: Tree) -> ir.Value:
    if isinstance(tree, tuple):
        return context.make_tuple(_b(), _numba_type(tree), [_packed(context, part) for part in tree])
    return context.get_dummy_value() if tree is None else tree.ir


_serial = itertools.count()


def unrolled(function: Callable[..., Tree]) -> Callable[..., Any]:
    """Make a function of values, and of tuples of them, callable from a kernel."""

    @functools.cache
    def result_type(kinds: Any) -> Any:
        scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
        with _emitting(ir.IRBuilder(scratch.append_basic_block())):
            return _numba_type(function(*_unpacked(kinds, None)))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        with _emitting(builder):
            return _packed(context, function(*_unpacked(signature.args[0], args[0])))

    def definition(_: Any, *given: Any) -> Any:
        kinds = types.StarArgTuple.from_types([*map(types.unliteral, given)])
        return result_type(kinds)(kinds), emit

    definition.__name__ = f"{function.__name__}_{next(_serial)}"
    return intrinsic(definition)
