"""A k-tile of one operand in shared memory, and the fragments that the tensor cores take from it.

The tile keeps the order of global memory, so that whole chunks can be copied: it is made of *lines*, which run along k
or along the outer side. Its chunks are *swizzled*: within each 128 bytes they are permuted by the number of their line,
so that the eight which shared memory serves together always lie in different banks, with no padding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from hotloop.kernels.cuda.jit.intrinsics import F32, Quad, Value, bits_of, load_aligned, loop, reinterpreted
from hotloop.kernels.cuda.jit.tensor_cores import CHUNK_BYTES, load_matrices, to_tf32


class KTile(NamedTuple):
    """The layout of `width` rows of A, or columns of B, with `depth` terms. Both are powers of two."""

    width: int
    depth: int
    itemsize: int
    along_k: bool

    @property
    def size(self) -> int:
        return self.width * self.depth

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def chunk(self) -> int:
        """The elements in a chunk."""
        return CHUNK_BYTES // self.itemsize

    @property
    def lines(self) -> int:
        return self.width if self.along_k else self.depth

    @property
    def line_chunks(self) -> int:
        return self.size // (self.lines * self.chunk)

    @property
    def steps(self) -> int:
        """How many `mma` in a row take all its terms."""
        return self.depth // (2 * self.chunk)

    @property
    def is_read_in_quads(self) -> bool:
        """`ldmatrix` transposes only 16-bit elements. Here a lane loads four neighbours, for four groups of eight."""
        return self.itemsize == 4 and not self.along_k

    def _swizzled(self, line: Any, chunk: Any) -> Any:
        number = line * self.line_chunks + chunk
        above = number // max(self.line_chunks, 8)
        return number ^ (above % 4 * 2 if self.is_read_in_quads else above % 8)

    def at(self, start: Value, line: Value, chunk: Value, more_lines: Any = 0, more_chunks: Any = 0) -> Value:
        """The pointer to a chunk's bytes, from that to the tile's.

        What is added to its line and its number must have no bit in common with them. The swizzle then distributes
        over the two parts, and most of a constant one becomes an instruction's offset.
        """
        more = self._swizzled(more_lines, more_chunks)
        return start + (self._swizzled(line, chunk) ^ more % 8) * CHUNK_BYTES + more // 8 * (8 * CHUNK_BYTES)

    def shares(self, thread: Value, threads: int) -> tuple[tuple[Value, range], tuple[Value, range]]:
        """The lines that a thread copies, and the chunks in each: a first one, and what is added to that."""
        across = min(self.line_chunks, max(8, threads // self.lines))  # eight neighbouring threads read a cache line
        lines = thread // across, range(0, self.lines, threads // across)
        return lines, (thread % across, range(0, self.line_chunks, across))

    def fill(self, start: Value, like: Value, thread: Value, threads: Any, element: Callable[..., Value]) -> None:
        """Write `element(line, position)` one at a time, in the type that `like` points to. It needs no alignment."""

        def write(number: Value, _: None) -> None:
            line, position = number // (self.size // self.lines), number % (self.size // self.lines)
            chunk = reinterpreted(self.at(start, line, position // self.chunk), like.type)
            chunk[position % self.chunk] = element(line, position)

        loop(thread, self.size, threads, write)

    def outer_index(self, group: Any, member: Any) -> Any:
        """The row of A, or the column of B, that is a member of one of the fragments' groups of eight."""
        return group // 4 * 32 + member * 4 + group % 4 if self.is_read_in_quads else group * 8 + member

    def fragments(self, start: Value, first: Any, count: int, step: Any, lane: Value, of_a: bool) -> tuple[Quad, ...]:
        """A lane's words for one of the `steps`, and for `count` rows or columns from `first`, a multiple of that, on.

        Each 16 have a quad: the words of one fragment of A, or of two of B. `rounded` must follow.
        """
        if self.is_read_in_quads:
            groups: list[tuple[Value, ...]] = []
            for chunk in range(0, count // 4, 8):
                places = [self.at(start, lane % 4, first // 4 + lane // 4, 8 * step + late, chunk) for late in (0, 4)]
                quads = (load_aligned(reinterpreted(place, F32.as_pointer())) for place in places)
                groups += zip(*(map(bits_of, quad) for quad in quads), strict=True)
            pairs = zip(groups[::2], groups[1::2], strict=True)
            return tuple((x[0], y[0], x[1], y[1]) if of_a else (*x, *y) for x, y in pairs)
        group, late = (lane // 8 % 2, lane // 16) if of_a else (lane // 16, lane // 8 % 2)
        if self.along_k:
            places = [self.at(start, first + group * 8 + lane % 8, late, i, 2 * step) for i in range(0, count, 16)]
        else:
            places = [
                self.at(start, late * 8 + lane % 8, first // 8 + group, 16 * step, i) for i in range(0, count // 8, 2)
            ]
        return tuple(load_matrices(place, not self.along_k) for place in places)

    def rounded(self, fragments: tuple[Quad, ...]) -> tuple[Quad, ...]:
        """Fragments as `mma` takes them. This is a step of its own, so that it need not wait for their loads."""
        return tuple(tuple(map(to_tf32, quad)) for quad in fragments) if self.itemsize == 4 else fragments
