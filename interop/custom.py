"""A user's forward and backward functions as a `Record`, of which each bridge makes an operator: docs/operators.md."""

import contextlib
import hashlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from hotloop.kernels.core import checks, dtype_names, dtypes
from hotloop.kernels.core.checks import DType, Shape
from hotloop.kernels.cpu.jit import pointers
from hotloop.kernels.ops.custom import kernel
from hotloop.kernels.ops.records import Named, Record

from .custom_passes import Absent, Pass

Function: TypeAlias = Callable[..., Any]
Names: TypeAlias = str | Sequence[str]

_REALS = dtypes.FLOAT32, dtypes.FLOAT64, *dtypes.HALVES
_DTYPES = dict(zip(("float32", "float64", "bfloat16", "float16"), _REALS, strict=True))
_DTYPES |= {dtype.name: dtype for dtype in pointers.DTYPES.values()}
_KINDS = {float: "a number", str: "a string", tuple: "a tuple of integers"}
_serials = itertools.count()


def in_record(name: str) -> str:
    """A record's name for one of the user's. The bridges then take none for one that they know, such as `out`."""
    return name + "_"


def _parameters(role: str, function: Any) -> Mapping[str, inspect.Parameter]:
    if isinstance(function, kernel):
        raise TypeError(f"{role} must be a Python function that calls a kernel's .launch, got the kernel itself")
    if not callable(function):
        raise TypeError(f"{role} must be a function, got {type(function).__name__}")
    parameters = inspect.signature(function).parameters
    for parameter in parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{role} must take each of its arguments by name, got `{parameter}`")
    return parameters


def _check_names(claim: str, given: Iterable[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"{claim} ({', '.join(known)}), got {unknown[0]!r}")


def _names(argument: str, given: Names, known: Sequence[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, tuple | list) else (given,)
    _check_names(f"{argument} must name the arrays that forward writes, among its parameters", names, known)
    return names


def _dtype(name: str, given: Any) -> DType:
    return _DTYPES[dtype_names.chosen(f"dtypes[{name!r}]", given, tuple(_DTYPES))]


def _always(dtype: DType) -> Callable[[DType], DType]:
    return lambda _: dtype


def _option_kind(parameter: inspect.Parameter) -> type:
    """`str` or `tuple` if the annotation or the default says so, and otherwise `float`, which stands for any number."""
    annotation, default = parameter.annotation, parameter.default
    written = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    if isinstance(default, str) or re.match(r"(Optional\[)?(str\b|Literal\[')", written):
        return str
    return tuple if isinstance(default, tuple | list) or re.search(r"(?i)\b(tuple|list|sequence)\b", written) else float


def _is_size(value: Any) -> bool:
    """Whether a value is an integer, which may be one of PyTorch's symbolic ones."""
    return hasattr(type(value), "__index__") and not hasattr(value, "__len__")


def _compiled(value: Any, is_outermost: bool = False) -> str:
    """What a function compiles to, the same in every process. The outermost one's variables count too."""
    if isinstance(value, tuple | list):
        return repr([*map(_compiled, value)])
    if inspect.iscode(value):
        return _compiled([value.co_code, value.co_names, value.co_consts])
    if inspect.isfunction(value):
        read = [value.__globals__.get(name) for name in value.__code__.co_names] if is_outermost else []
        for cell in (value.__closure__ or ()) if is_outermost else ():
            with contextlib.suppress(ValueError):  # not assigned yet
                read.append(cell.cell_contents)
        return _compiled([value.__code__, *read])
    return repr(value) if isinstance(value, int | float | str | bytes | np.number) else ""


def _taking(names: Iterable[str], function: Function) -> Function:
    """`function(**arguments)`, with a signature of these names, as a record needs."""

    def call(**arguments: Any) -> Any:
        return function(arguments)

    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return call


class Definition:
    """The checked arguments of `custom_op`.

    The forward function's parameters are its *operands*, then its results, and then its *options*. A call of the
    operator has the operands and the options.
    """

    def __init__(
        self, forward: Function, backward: Function | None, results: Names, saved: Names, shapes: Function | None,
        result_dtypes: Mapping[str, Any] | None, zero_results: bool, zero_gradients: bool,
    ) -> None:  # fmt: skip
        parameters = _parameters("forward", forward)
        written = re.sub(r"\W|_?forward_?", "", getattr(forward, "__name__", ""), flags=re.ASCII).strip("_")
        self.title = written if written.isidentifier() and written != "lambda" else "custom_op"
        self.returned, saved = _names("results", results, [*parameters]), _names("saved", saved, [*parameters])
        self._sort_parameters(parameters, self.returned + saved)
        _check_names("dtypes must have names of results", result_dtypes or {}, self.returned + saved)
        self.dtypes = {name: _dtype(name, dtype) for name, dtype in (result_dtypes or {}).items()}
        self._differentiable = tuple(n for n in self.returned if self.dtypes.get(n, dtypes.FLOAT32) in _REALS)
        self._saved, self._declared = saved, self.returned + saved
        self.results = self._differentiable + tuple(n for n in self._declared if n not in self._differentiable)
        self._shapes, self._shapes_take = shapes, () if shapes is None else tuple(_parameters("shapes", shapes))
        _check_names("shapes must take operands and options", self._shapes_take, [*self.operands, *self.options])
        self._forward = Pass(
            f"the forward function of {self.title}", forward, checks.flag("zero_results", zero_results)
        )
        self._backward_takes: Mapping[str, inspect.Parameter] = {}
        if backward is not None:
            self._backward_takes = _parameters("backward", backward)
            self._check_backward([*parameters])
            zeroes = checks.flag("zero_gradients", zero_gradients)
            self._backward = Pass(f"the backward function of {self.title}", backward, zeroes)
        self.record = self._make_record()
        # A framework knows an operator by its name, also in caches on disk. Defining one again gives a new name.
        traced = repr([[*parameters], [*self._backward_takes], self.results, saved, self.dtypes])
        traced += _compiled(shapes, is_outermost=True)
        self.name = f"{self.title}_{hashlib.sha256(traced.encode()).hexdigest()[:8]}_{next(_serials)}"

    def _sort_parameters(self, parameters: Mapping[str, inspect.Parameter], results: Sequence[str]) -> None:
        if not results or len(set(results)) < len(results) or not self.returned:
            raise ValueError(f"results must have a name, and results and saved each name once; got {results}")
        self.operands = tuple(itertools.takewhile(lambda name: name not in results, parameters))
        if not self.operands:
            raise TypeError(f"forward must take its operands before its results, got ({', '.join(parameters)})")
        later = [p for name, p in parameters.items() if name not in self.operands and name not in results]
        self.options = {parameter.name: _option_kind(parameter) for parameter in later}
        self._defaults = {p.name: p.default for p in parameters.values() if p.default is not p.empty}

    def _check_backward(self, given: Sequence[str]) -> None:
        gradients = [f"d{name}" for name in (*self._differentiable, *self.operands)]
        _check_names("backward must take forward's parameters and their gradients", self._backward_takes, [
            *given, *gradients,
        ])  # fmt: skip
        if unclear := [name for name in gradients if name in given]:
            raise TypeError(f"forward must rename {unclear[0]}, which is the name of {unclear[0][1:]}'s gradient")
        if missing := [name for name in self._differentiable if f"d{name}" not in self._backward_takes]:
            raise TypeError(
                f"backward must take d{missing[0]}, the gradient of the result {missing[0]}. If only backward needs "
                f"{missing[0]}, name it in saved and not in results"
            )

    def _make_record(self) -> Record:
        given, results = [*map(in_record, (*self.operands, *self.options))], tuple(map(in_record, self.results))
        count, outs = len(self._differentiable), ["out", *[f"{name}_out" for name in results[1:]]]
        kept = [in_record(name) for name in self.results if name in self._backward_takes]
        upstream = [f"d{name}" for name in results[:count]]
        return Record(
            _taking([*given, *outs], lambda arguments: self._add_forward(arguments, [*map(arguments.get, outs)])),
            _taking([*upstream, *given, *kept, "needs", "out"], self._add_backward),
            tuple(map(in_record, self.operands)),
            lambda **arguments: self._result_shapes(arguments),
            results=results[:count],
            by_products=results[count:],
            dtypes={in_record(name): dtypes.widened for name in self._saved}
            | {in_record(name): _always(dtype) for name, dtype in self.dtypes.items()},
        )

    # The operator's front.

    def function(self, call: Function) -> Any:
        """A function with the operator's signature, which hands `call` a tuple of operands and one of options.

        It is written out, so that Python binds its arguments, quickly and in a way that `torch.compile` can follow.
        """
        names, listed = [*self.operands, *self.options], list[str]()
        for before, name in zip([None, *names], names, strict=False):
            if before in self._defaults and name not in self._defaults and "*" not in listed:
                listed.append("*")
            listed.append(f"{name}=defaults[{name!r}]" if name in self._defaults else name)
        operands, options = ("".join([f"{name}, " for name in group]) for group in (self.operands, self.options))
        source = (
            f"def closure(call_of_operator, defaults):\n"
            f"    def operator({', '.join(listed)}):\n"
            f"        return call_of_operator(({operands}), ({options}))\n"
            f"    return operator"
        )
        made: dict[str, Any] = {}
        exec(compile(source, f"<the operator {self.name}>", "exec"), globals(), made)
        operator = made["closure"](call, self._defaults)
        operator.__name__ = operator.__qualname__ = self.title
        operator.__doc__ = self._forward.function.__doc__
        return operator

    def refuse_operand(self, name: str, value: Any, needed: str) -> TypeError:
        advice = "" if name == self.operands[0] else f". An option goes after {self._declared[0]} among its parameters"
        return TypeError(f"{name} must be {needed}, as an operand of forward; got {type(value).__name__}{advice}")

    def checked_options(self, values: Sequence[Any]) -> list[Any]:
        checked = []
        for (name, kind), value in zip(self.options.items(), values, strict=True):
            if kind is tuple and isinstance(value, tuple | list):
                value = [
                    entry if isinstance(entry, int) else checks.integer(name, entry, -(1 << 63)) for entry in value
                ]
            elif not (value is None or (kind is not tuple and isinstance(value, str if kind is str else (int, float)))):
                value = self._number(name, kind, value)
            checked.append(value)
        return checked

    def _number(self, name: str, kind: type, value: Any) -> Any:
        if kind is float and isinstance(value, np.integer | np.floating | np.bool_):
            return value.item()
        advice = "One that is a string or a tuple needs an annotation or a default that says so"
        if hasattr(value, "shape"):
            advice = f"An array goes before {self._declared[0]} among its parameters, and an option cannot be traced"
        raise TypeError(f"{name} must be {_KINDS[kind]}, as an option of forward; got {type(value).__name__}. {advice}")

    def without_derivatives(self, wanted: str) -> NotImplementedError:
        return NotImplementedError(
            f"{self.title} has only the first derivative that its backward function gives, so it cannot take {wanted}. "
            "A formula for elementwise or rowwise has all derivatives"
        )

    # The record's functions. Their arguments have the record's names.

    def _result_shapes(self, arguments: Named) -> list[Shape]:
        given: Any = {}
        if self._shapes is not None:
            values = {name: arguments[in_record(name)] for name in self._shapes_take}
            given = self._shapes(**{name: tuple(v) if isinstance(v, list) else v for name, v in values.items()})
        if not isinstance(given, dict):
            if len(self.results) > 1:
                raise TypeError(f"shapes must return a dict by the names of {self._declared}, got {given!r}")
            given = {self.results[0]: given}
        _check_names("shapes must return the shapes of results", given, self._declared)
        shapes = []
        for name in self.results:
            shape = given.get(name, arguments[in_record(self.operands[0])].shape)
            shape = (shape,) if _is_size(shape) else shape
            if not (isinstance(shape, tuple | list) and all(_is_size(size) and size >= 0 for size in shape)):
                raise TypeError(f"shapes must give {name} a tuple of integers that are not negative, got {shape!r}")
            shapes.append(tuple([int(size) if isinstance(size, np.integer) else size for size in shape]))
        return shapes

    def _taken(self, names: Iterable[str], arguments: Named) -> dict[str, Any]:
        return {name: arguments[in_record(name)] for name in names}

    def _add_forward(self, arguments: Named, outs: Sequence[Any]) -> Any:
        read, written = self._taken(self.operands, arguments), dict(zip(self.results, outs, strict=True))
        self._forward.add_to(outs[0].slot.planner, read, written, self._taken(self.options, arguments))
        return outs if len(outs) > 1 else outs[0]

    def _add_backward(self, arguments: Named) -> None:
        takes, x, written = self._backward_takes, arguments[in_record(self.operands[0])], dict[str, Any]()
        for name, out in zip(self.operands, arguments["out"], strict=True):
            operand, parameter = arguments[in_record(name)], takes.get(f"d{name}")
            if parameter is None:
                if out is not None:
                    lack = f"its backward function does not take d{name}" if takes else "it has no backward function"
                    raise TypeError(f"the gradient of {name} is needed from {self.title}, but {lack}")
            elif out is None and operand is not None and parameter.default is not None:
                if operand.dtype not in _REALS:
                    raise TypeError(f"{self._backward.title} must not take d{name}, since {name} is {operand.dtype}")
                written[parameter.name] = Absent(operand.shape, operand.dtype)
            else:
                written[parameter.name] = out
        read = self._taken([name for name in (*self.operands, *self.results) if name in takes], arguments)
        for name, shape in zip(self._differentiable, self._result_shapes(arguments), strict=False):
            gradient = arguments[f"d{in_record(name)}"]
            read[f"d{name}"] = Absent(shape, self.dtypes.get(name, x.dtype)) if gradient is None else gradient
        options = self._taken([name for name in self.options if name in takes], arguments)
        self._backward.add_to(x.slot.planner, read, written, options)
