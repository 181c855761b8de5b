"""Seeded random functions of images, as Python source, with views, in-place changes and operators that we lack."""

import random

import torch
import torch.nn.functional as F

LAYOUTS = (0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)
LACKING = {"cumsum", "atan"}  # the operators that PyTorch is to run


class RandomFunction:
    """`function(*inputs)`, built line by line. Each line is run as it is added, which tells its shape.

    Every distinct chain of element-wise operators is a formula to compile, so `arithmetic` limits their number.
    """

    def __init__(self, seed, steps=14, arithmetic=3, dtype=torch.float32):
        self._random, self._dtype = random.Random(seed), dtype
        self._generator = torch.Generator().manual_seed(seed)
        self._names, self._lines, self._images, self._read = {"torch": torch, "F": F}, [], [], set()
        self.inputs = []
        shape = self._pick(1, 2, 3), self._pick(1, 3, 8), self._pick(1, 5, 6), self._pick(4, 7)
        self._images.append(self._input(*shape))
        kinds = [self._convolve, self._view, self._view, self._move, self._move, self._pool, self._multiply]
        kinds += [self._write, self._lacking, self._normalise]
        chosen = self._random.choices(kinds, k=steps - arithmetic) + [self._arithmetic] * arithmetic
        for add in self._random.sample(chosen, steps):
            name = self._pick(*self._images[-3:])
            self._read.add(name)
            add(name, *self._names[name].shape)
        returned = [name for name in self._images if name not in self._read or self._random.random() < 0.15]
        parameters = ", ".join(f"a{number}" for number in range(len(self.inputs)))
        self.source = "\n    ".join([f"def function({parameters}):", *self._lines, f"return {', '.join(returned)}"])
        exec(self.source, scope := {"torch": torch, "F": F})
        self.function = scope["function"]

    def _pick(self, *choices):
        return self._random.choice(choices)

    def _input(self, *shape, scale=1.0):
        values = torch.randn(shape, dtype=self._dtype, generator=self._generator) * scale
        if len(shape) == 4:
            values = torch.empty_permuted(shape, self._pick(*LAYOUTS), dtype=self._dtype).copy_(values)
        self._names[name := f"a{len(self.inputs)}"] = values
        self.inputs.append(values)
        return name

    def _run(self, line):
        exec(line, self._names)
        self._lines.append(line)

    def _image(self, expression):
        self._run(f"{(name := f't{len(self._lines)}')} = {expression}")
        self._images.append(name)
        return name

    def _like(self, x, ignored_axis=None):
        """An earlier image with the shape of x, which may be x."""

        def shape(name):
            return [n for axis, n in enumerate(self._names[name].shape) if axis != ignored_axis]

        self._read.add(name := self._pick(*[name for name in self._images if shape(name) == shape(x)]))
        return name

    def _part(self, length):
        start = self._random.randrange(length)
        return f"{start}:{self._random.randint(start + 1, length)}"

    def _convolve(self, x, n, c, h, w):
        taps, stride, groups = self._pick(1, 3), self._pick(1, 1, 2), self._pick(1, 1, c)
        filters = c if groups > 1 else self._pick(c, 3, 8)
        bias, scale = self._pick(False, True) and self._input(filters), (c // groups * taps**2) ** -0.5
        options = f"{bias or None}, {stride}, {taps // 2}, groups={groups}"
        if self._random.random() < 0.2 and h * w < 50:
            self._image(
                f"F.conv_transpose2d({x}, {self._input(c, filters // groups, taps, taps, scale=scale)}, {options})"
            )
        else:
            self._image(f"F.conv2d({x}, {self._input(filters, c // groups, taps, taps, scale=scale)}, {options})")

    def _multiply(self, x, n, c, h, w):
        self._image(f"F.linear({x}.permute(0, 2, 3, 1), {self._input(c, c, scale=c**-0.5)}).permute(0, 3, 1, 2)")

    def _view(self, x, n, c, h, w):
        views = [f"transpose({self._pick(0, 1, 2)}, 3)", f"reshape({n}, {c}, {w}, {h})", f"reshape({c}, {n}, {h}, {w})"]
        views += ["chunk(2, 1)[-1]", f"mean(3, True).expand({n}, {c}, {h}, {w})", "select(2, -1).unsqueeze(2)"]
        self._image(
            self._pick(f"{x}[:, {self._part(c)}]", f"{x}[..., {self._part(h)}, ::2]", *(f"{x}.{v}" for v in views))
        )

    def _move(self, x, n, c, h, w):
        axis, amounts = self._pick(0, 1, 1, 1, 3), [self._pick(0, 0, 1, 2) for _ in range(4)]
        kind = self._random.randrange(4) if n * c * h * w < 2000 else 0
        if kind == 0:
            self._image(f"{x}.{self._pick('clone()', 'contiguous()', f'flip({axis})', f'roll(1, {axis})')}")
        elif kind == 1:
            self._image(f"F.pad({x}, {amounts}, {self._pick(repr('constant'), repr('replicate'))})")
        else:
            parts = [self._like(x, axis) for _ in range(self._pick(1, 2))]
            self._image(f"torch.cat([{', '.join([*parts, x])}], {axis})")

    def _pool(self, x, n, c, h, w):
        pools = "F.avg_pool2d({}, 3, 1, 1)", "F.adaptive_avg_pool2d({}, (2, 3))", "F.interpolate({}, (6, 4))"
        self._image(self._pick(*pools, "{}.sum(2, True)", "F.max_pool2d({}, 3, 2, 1)").format(x))

    def _normalise(self, x, n, c, h, w):
        """Its eps is large, so that a channel of equal values magnifies no rounding error."""
        affine = f"{self._input(c)}, {self._input(c)}"
        if n * h * w > 1:
            norms = f"F.batch_norm({x}, None, None, {affine}, True, eps=0.1)", f"F.group_norm({x}, 1, {affine}, 0.1)"
            self._image(self._pick(*norms))

    def _arithmetic(self, x, n, c, h, w):
        self._image(f"{x}.relu()" if self._pick(False, True) else f"{x} + {self._like(x)}")

    def _write(self, x, n, c, h, w):
        """Changes a copy, through a view, while another view of it is alive."""
        target = self._image(f"{x}.clone()")
        self._image(f"{target}.transpose(2, 3)")
        part = self._pick(f"[:, {self._part(c)}]", f"[..., {self._part(w)}]", f"[{self._random.randrange(n)}]")
        self._run(self._pick(f"{target}{part}.zero_()", f"{target}{part} = {self._like(x)}{part}.flip(-1)"))

    def _lacking(self, x, n, c, h, w):
        self._image(self._pick(f"{x}.cumsum(3)", f"{x}.atan()"))
