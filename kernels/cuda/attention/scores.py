"""A tile of scores, with its masks and its dropout, and the gradients of one."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hotloop.kernels.core.problems import Score
from hotloop.kernels.cuda.elementwise import uniform
from hotloop.kernels.cuda.jit import formulas
from hotloop.kernels.cuda.jit.indexing import Divisor, divided, dot
from hotloop.kernels.cuda.jit.intrinsics import (
    Tree,
    Value,
    at_least,
    at_most,
    cast,
    i32,
    load_aligned,
    when,
    where,
)

from .products import Matrix, Products, Stop, Tile, each


class Arrays(NamedTuple):
    """Something for each of the kernels' arrays, which all have four axes. An array that is absent is None."""

    q: Any
    k: Any
    v: Any
    mask: Any  # an additive one; a boolean one is an argument of its own, and has these steps too
    y: Any
    logsumexp: Any
    dy: Any = None
    summaries: Any = None  # a quad for each query of each whole tile: a `Summary`, and a zero
    dq: Any = None
    dk: Any = None
    dv: Any = None
    dmask: Any = None


class Summary(NamedTuple):
    """What the backward pass needs to know of a query."""

    shift: Value  # its logsumexp, or 0 if it sees no key
    factor: Value  # which makes `exp(score - shift)` sum to 1
    delta: Value  # the sum of dy * y


class Plan(NamedTuple):
    grid: tuple[Divisor, ...]  # the digits of a block's number, of which the example's is the rest
    batch: Any
    heads: Any
    sharing: Divisor  # how many heads of q use one of k and v
    queries: Any
    keys: Any
    features: Any
    value_features: Any
    causal: Any
    steps: Arrays


class Variant(NamedTuple):
    """What a kernel knows of the scores when it is compiled."""

    score: Score | None
    is_plain: bool  # that there is no mask and no dropout. Otherwise it looks for them at run time


class Place(NamedTuple):
    """Where a tile of scores lies."""

    example: Value
    head: Value
    query: Value  # the first one
    key: Value
    is_transposed: bool = False  # whether its rows are keys


class Block:
    """The steps that the kernels are made of. All of a block's threads must take each one together."""

    def __init__(
        self, variant: Variant, products: Products, plan: Plan, arrays: Any, allowed: Value, numbers: Any, random: Any
    ) -> None:
        self.variant, self.products, self.plan = variant, products, plan
        self.arrays, self.allowed = Arrays(*arrays), allowed
        self.scale, self.rate, self.keep_scale = numbers
        self.random_key, self.random_start = random
        self.tile, self.zero = products.tile, self.arrays.q.zero

    def at(self, name: str, *indices: Any) -> Value:
        """The address of an array's element. Indices that are left out are 0."""
        return getattr(self.arrays, name) + dot(indices, getattr(self.plan.steps, name)[: len(indices)])

    def matrix(self, name: str, place: Place) -> Matrix:
        """All rows of q, k, v, y or one of their gradients, for the place's head."""
        plan, base = self.plan, name.removeprefix("d")
        head, rows = (divided(place.head, plan.sharing)[0], plan.keys) if base in "kv" else (place.head, plan.queries)
        features = plan.features if base in "qk" else plan.value_features
        return Matrix(self.at(name, place.example, head), getattr(plan.steps, name)[2], rows, features)

    def key_end(self, query: Value) -> Value:
        """The end of the keys that a tile of queries can see."""
        return where(self.plan.causal != 0, at_most(query + self.tile.rows, self.plan.keys), self.plan.keys)

    def walk(
        self, start: Place, end: Value, owned: Sequence[str], walked: Sequence[str],
        body: Callable[[Place, Stop, Tree], Tree], state: Tree,
    ) -> Tree:  # fmt: skip
        """`state = body(place, stop, state)` for each tile along the keys, or the queries if `start` is transposed."""
        row, first = (start.key, start.query) if start.is_transposed else (start.query, start.key)

        def visit(stop: Stop, state: Tree) -> Tree:
            place = start._replace(query=stop.row) if start.is_transposed else start._replace(key=stop.row)
            return body(place, stop, state)

        matrices = [self.matrix(name, start).from_row(row) for name in owned], [self.matrix(n, start) for n in walked]
        return self.products.walk(*matrices, first, end, visit, state)

    def _spread(
        self, place: Place, of_query: Callable[[Value], Any], of_key: Callable[[Value], Any]
    ) -> tuple[Tile, Tile]:
        """Two tiles, with a function of each element's query and one of its key. Both count from the place."""
        of_row, of_column = (of_key, of_query) if place.is_transposed else (of_query, of_key)
        columns = tuple(map(of_column, self.products.columns(self.tile.columns)))
        tiles = tuple((of_row(row),) * len(columns) for row in self.products.rows), (columns,) * len(self.products.rows)
        return (tiles[1], tiles[0]) if place.is_transposed else tiles

    def _positions(self, place: Place) -> tuple[Tile, Tile]:
        return self._spread(place, place.query.__add__, place.key.__add__)

    def _masked(self, scores: Tile, place: Place) -> Tile:
        plan, steps = self.plan, self.plan.steps.mask
        start = dot((place.example, place.head), steps[:2])
        offsets = self._spread(
            place,
            lambda i: start + at_most(place.query + i, plan.queries - 1) * steps[2],
            lambda j: at_most(place.key + j, plan.keys - 1) * steps[3],
        )

        def added(s: Value, of_query: Value, of_key: Value) -> Value:
            return s + self.arrays.mask[of_query + of_key]

        def selected(s: Value, of_query: Value, of_key: Value) -> Value:
            return where(self.allowed[of_query + of_key] != 0, s, -math.inf)

        for pointer, apply in (self.arrays.mask, added), (self.allowed, selected):
            scores = when(pointer.present, functools.partial(each, apply, scores, *offsets), scores)
        return scores

    def _visible(self, scores: Tile, place: Place) -> Tile:
        """The scores, with -inf beyond the edges and beyond a causal diagonal. Most tiles cross none of those."""
        plan, sides = self.plan, (self.tile.rows, self.tile.columns)
        queries, keys = sides[::-1] if place.is_transposed else sides
        query_room, key_room = (
            i32(at_most(plan.queries - place.query, queries)),
            i32(at_most(plan.keys - place.key, keys)),
        )
        diagonal = i32(where(plan.causal != 0, at_least(at_most(place.query - place.key, keys), -queries), keys))

        def hidden() -> Tile:
            ends, js = self._spread(place, lambda i: where(i < query_room, at_most(i + diagonal + 1, key_room), 0), i32)
            return each(lambda s, end, j: where(j < end, s, -math.inf), scores, ends, js)

        return when((query_room < queries) | (key_room < keys) | (diagonal < keys - 1), hidden, scores)

    def scores(self, place: Place, stop: Stop) -> tuple[Tile, Tile | None]:
        """The scores, which are -inf where masked out; and the derivatives of a score function, if there is one."""
        scores, slopes = each(self.scale.__mul__, self.products.dot_products(stop, 0)), None
        if self.variant.score is not None:
            formula = formulas.compiled(self.variant.score.with_slope)
            pairs: Any = each(
                lambda s, i, j: formula((s, *(cast(n, s.type) for n in (i, j, place.head)))),
                scores,
                *self._positions(place),
            )
            scores, slopes = each(operator.itemgetter(0), pairs), each(operator.itemgetter(1), pairs)
        return self._visible(scores if self.variant.is_plain else self._masked(scores, place), place), slopes

    def dropped(self, place: Place, *tiles: Tile) -> tuple[Tile, ...]:
        """The tiles, times 0 for each weight that is dropped, and times `1 / (1 - rate)` for the others."""
        plan, first_row = self.plan, (place.example * self.plan.heads + place.head) * self.plan.queries

        def factor(i: Value, j: Value) -> Value:
            position = self.random_start + (first_row + i) * plan.keys + j
            return where(uniform(self.random_key, position, self.zero) < self.rate, 0, self.keep_scale)

        def scaled() -> tuple[Tile, ...]:
            factors = each(factor, *self._positions(place))
            return tuple(each(operator.mul, tile, factors) for tile in tiles)

        return tiles if self.variant.is_plain else when(self.rate != 0, scaled, tiles)

    def summaries(self, place: Place) -> Any:
        """A tile with the `Summary` of each element's query."""
        products, start = self.products, self.at("summaries", place.example, place.head) + 4 * place.query
        offsets = products.column_offsets(self.tile.columns)
        if not place.is_transposed:
            return tuple((Summary(*load_aligned(start + 4 * row)[:3]),) * len(offsets) for row in products.rows)
        first = start + 4 * products.first_column  # from which the loads take constant offsets
        return (tuple(Summary(*load_aligned(first + 4 * offset)[:3]) for offset in offsets),) * len(products.rows)

    def weights(self, place: Place, stop: Stop, summaries: Any) -> tuple[Tile, Tile | None]:
        """The softmax of the scores before dropout, and the derivatives of a score function."""
        scores, slopes = self.scores(place, stop)
        return each(lambda s, query: self.products.exp(s - query.shift) * query.factor, scores, summaries), slopes

    def gradients(self, place: Place, stop: Stop, summaries: Any) -> tuple[Tile, Tile, Tile]:
        """The weights after dropout; and the gradients of the scores, and of what a score function takes.

        The second matrices of the walk are dy and v.
        """
        weights, slopes = self.weights(place, stop, summaries)
        kept, dweights = self.dropped(place, weights, self.products.dot_products(stop, 1))
        dscores = each(lambda w, dw, query: where(w == 0, 0, w * (dw - query.delta)), weights, dweights, summaries)
        if slopes is None:
            return kept, dscores, dscores
        return kept, dscores, each(lambda dscore, slope: where(dscore == 0, 0, dscore * slope), dscores, slopes)
