"""Seeded random programs over many types and special values, which must match bit for bit.

Numbers are kept small and whole, so that every order of summation gives the same result even in
bfloat16. Any step may raise, and must then raise the same error in both runs. On a GPU, indices
and scalars are sometimes left on the host. FULLRES_PROGRAMS=100000 makes it a long run.
"""

import copy
import gc
import os
import random
from math import inf, nan
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import honours_conjugates, in_layout, tiled

import fullres
from fullres.ops.primitives import subscript

PROGRAMS = int(os.environ.get("FULLRES_PROGRAMS", 100))
FIRST = int(os.environ.get("FULLRES_FIRST_PROGRAM", 0))
BATCH = 25
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TYPES = [*FLOATS * 3, torch.bool, torch.uint8, torch.uint16, torch.int16, torch.int32, torch.int64]
NUMBERS = [0, 1, 2, -1, 3.0, -0.0, True, 300, -1e9, inf, -inf, nan]


def small(x):
    """Bring finite numbers back to -3 to 3, and drop the sign of zero, which depends on order."""
    if x.is_floating_point():
        finite = x.nan_to_num(0, 0, 0)  # A mask would be small, and so end the chain of lazy ops.
        return finite.round().fmod(4) + (x - finite)
    return x if x.dtype in (torch.bool, torch.uint16) else x.fmod(4)


class Program:
    """Every variable is a 4D tensor. Choices depend on shapes alone, so both runs make the same."""

    def __init__(self, seed, device):
        self.rng, self.device, self.seen, self.log = random.Random(seed), device, [], []
        self.numbers = torch.Generator().manual_seed(seed)
        batch = random.Random(seed // BATCH)  # so that most ops' shapes have been predicted before
        shape = [batch.randint(*bounds) for bounds in ((1, 2), (2, 4), (5, 10), (5, 10))]
        x = self.constant(shape, self.rng.choice(TYPES), special=self.rng.random() < 0.6)
        layout = batch.choice(["contiguous", "channels_last", "transposed"])
        self.variables, self.numel = [in_layout(x, layout).clone()], x.numel()

    def run(self):
        kinds = [self.move] * 4 + [self.compute] * 4 + [self.differentiate, self.view] * 2
        kinds += [self.write] * 3 + [self.convert, self.loop, self.observe]
        for _ in range(self.rng.randint(3, 9)):
            try:
                result = self.rng.choice(kinds)(self.rng.choice(self.variables))
            except (RuntimeError, IndexError, TypeError, ValueError) as error:
                if isinstance(error, fullres.FullresError):
                    raise
                result = self.log.append(type(error).__name__)
            if result is not None and 0 < result.numel() <= 4 * self.numel:
                self.variables.append(result)
        return self.variables + self.seen

    def one_of(self, *choices):
        chosen = self.rng.choice(choices)
        self.log.append(chosen.__code__.co_firstlineno)
        return chosen()

    def integers(self, low, high, shape):
        return torch.randint(low, high, shape, generator=self.numbers)

    def constant(self, shape, dtype, special=False):
        x = self.integers(-3 * dtype.is_signed, 4, shape).to(dtype)
        for number in [inf, -inf, nan, -0.0, -0.0] if special and dtype.is_floating_point else []:
            if self.rng.random() < 0.6:
                x.view(-1)[self.rng.randrange(x.numel())] = number
        return x.to(self.device)

    def anywhere(self, tensor):
        """Leave a tensor on the host, or else send it to the program's device."""
        return tensor if self.rng.random() < 0.4 else tensor.to(self.device)

    def number(self, x):
        number = self.rng.choice(NUMBERS)
        if self.rng.random() < 0.7 or not (x.is_floating_point() or number in (0, 1, 2)):
            return number
        return self.anywhere(torch.tensor(number, dtype=torch.float64).to(x.dtype))

    def peer(self, x):
        alike = [y for y in self.variables if (y.shape, y.dtype) == (x.shape, x.dtype)]
        return self.rng.choice([*alike, self.constant(x.shape, x.dtype, special=True)])

    def places(self, x, axis, shape=(3,), may_fail=False):
        # On a GPU, an index out of range would end the process.
        beyond = may_fail and self.device == "cpu" and self.rng.random() < 0.1
        return self.integers(0, x.shape[axis] + 3 * beyond, shape).to(self.device)

    def distinct_places(self, x, axis):
        return self.anywhere(torch.randperm(x.shape[axis], generator=self.numbers)[:3])

    def mask(self, shape):
        return (self.integers(0, 3, shape) == 0).to(self.device)

    def part(self, x):
        starts = [self.rng.randrange(n) for n in x.shape]
        steps = [self.rng.choice([1, 1, 2]) for _ in starts]
        return tuple(slice(i, i + self.rng.randint(1, 4), step) for i, step in zip(starts, steps))

    def move(self, x):
        """These only move elements, so even the sign of a zero must survive."""
        rng, axis = self.rng, self.rng.randrange(4)
        before = (slice(None),) * axis
        return self.one_of(
            lambda: x[(*before, self.anywhere(self.places(x, axis, may_fail=True).cpu() - 1))],
            lambda: x[(*before, [0, -1])],
            lambda: x[:, :, self.places(x, 2, (4, 1)), self.anywhere(self.places(x, 3).cpu())],
            lambda: x.index_select(axis, self.places(x, axis, may_fail=True)),
            lambda: x.gather(axis, self.places(x, axis, x.shape, may_fail=True)),
            lambda: x[self.anywhere(self.mask(x.shape[:3]).cpu())][None, None],
            lambda: x.masked_fill(self.mask(x.shape[2:]), self.number(x)),
            lambda: x.index_fill(axis, self.places(x, axis), self.number(x)),
            lambda: x.scatter(axis, self.places(x, axis, (1, 1, 1, 1)), rng.choice(NUMBERS)),
            lambda: x.where(self.mask(x.shape), self.number(x)),
            lambda: F.pad(x, (1, 0, 2, 1), value=rng.choice(NUMBERS)),
            lambda: F.pad(x, (1, 0, 0, 1), rng.choice(["replicate", "reflect", "circular"])),
            lambda: torch.full_like(x, rng.choice(NUMBERS)),
            lambda: torch.cat([x, self.peer(x)], axis),
            lambda: x.flip(axis),
            lambda: x.roll(rng.randint(1, 3), axis),
            lambda: x.tril(rng.randint(-2, 2)),
            lambda: x.repeat(1, 1, 2, 1),
            lambda: F.interpolate(x, scale_factor=rng.choice([1.5, 2])),
            lambda: copy.deepcopy(x),
        )

    def formula(self, x):
        rng, (_, c, _, w), axis = self.rng, x.shape, self.rng.randrange(4)
        k, stride = rng.choice([1, 3]), rng.randint(1, 2)
        reduction = rng.choice(["sum", "amax", "amin"])

        def signs(*shape):
            return (self.integers(0, 2, shape) * 2 - 1).to(self.device, x.dtype)

        # In bfloat16, oneDNN lets an infinity reach neighbours in some layouts and not in others.
        image = x.nan_to_num(0, 1, -1) if x.dtype == torch.bfloat16 else x

        def terms():
            return small(self.peer(x))

        def product(y):
            bias, options = signs(3), {"beta": rng.choice([0, 1, 2]), "alpha": 1 / 4096}
            if not x.is_floating_point():
                return torch.baddbmm(bias, y, signs(len(y), w, 3))
            return torch.baddbmm(bias, y * 64, signs(len(y), w, 3) * 1024, **options) / 16

        return self.one_of(
            lambda: x * self.peer(x).detach(),
            lambda: x - self.number(x),
            lambda: x.clamp(min=rng.choice(NUMBERS)),
            lambda: x.maximum(self.peer(x).detach()),
            lambda: x.sum(axis, keepdim=True),
            lambda: x.amax(axis, keepdim=True),
            lambda: x.max(axis, keepdim=True).values,
            lambda: x.cumsum(axis),
            lambda: x.sort(dim=axis, stable=True).values,
            lambda: F.conv2d(image, signs(2, c, k, k), signs(2), stride, k // 2),
            lambda: F.conv_transpose2d(image, signs(c, 2, k, k), None, stride),
            lambda: F.max_pool2d(x, k, stride),
            lambda: F.avg_pool2d(x, 2, stride, rng.randint(0, 1)) * 4,
            lambda: F.interpolate(x, scale_factor=(2, stride), mode="bilinear") * 16,
            lambda: product(x.flatten(0, 1))[None],
            lambda: x.index_add(axis, self.places(x, axis, [x.shape[axis]], True), terms()),
            lambda: x.scatter_add(axis, self.places(x, axis, x.shape, True), terms()),
            lambda: x.scatter_reduce(
                axis, self.places(x, axis, x.shape), terms(), reduction, include_self=k > 1
            ),
            lambda: self.move(x) if x.requires_grad else x.argmax(axis, keepdim=True),
        )

    def compute(self, x):
        return small(self.formula(small(x)))

    def differentiate(self, x):
        if x.is_floating_point():
            x = small(x).requires_grad_()
            y = self.formula(x)
            if y.requires_grad:  # ties share a gradient in up to six parts, which must stay exact
                (gradient,) = torch.autograd.grad(y, x, self.constant(y.shape, y.dtype).sign())
                # Under any dispatch mode, some of autograd's own formulas choose other strides.
                return small(gradient * 4).contiguous()

    def view(self, x):
        rng, axis = self.rng, self.rng.randrange(4)
        return self.one_of(
            lambda: x[self.part(x)],
            lambda: x.narrow(axis, 1, x.shape[axis] - 1),
            lambda: x.transpose(axis, rng.randrange(4)),
            lambda: x.reshape(rng.sample(list(x.shape), 4)),
            lambda: x[:1].expand(2, -1, -1, -1),
            lambda: x if x.dtype == torch.bool or x.is_floating_point() else x.view(torch.uint8),
        )

    def convert(self, x):
        dtype = self.rng.choice(TYPES)
        return self.one_of(
            lambda: small(x.float().nan_to_num(1, 2, 3)).abs().to(dtype),
            lambda: x.to(dtype) if dtype.is_floating_point else x != 0,
            lambda: x.cpu().to(self.device),
            lambda: self.through_complex(x),
            # Of an axis of length one, only the stride's place in the order of axes is kept.
            lambda: x.nan_to_num(0, 1, 2).view(torch.int16) if x.shape[3] > 1 else None,
            lambda: self.through_sparse(x),
        )

    def through_complex(self, x):
        z = torch.complex(x.float(), self.peer(x).float())
        return (z.conj() if honours_conjugates(self.device) else z).imag.clone()

    def through_sparse(self, x):
        if self.device == "cpu":
            sparse = small(x).to_sparse()
            self.seen.append(sparse.values().clone())
            return small(sparse.neg_().to_dense())

    def write(self, x):
        axis, other = self.rng.randrange(4), self.rng.choice(self.variables)
        before, rest = (slice(None),) * axis, x.shape[axis] - 1
        if 0 in x.stride():  # which of the writes to one element wins is up to the kernel
            return

        def source(y):
            return y if y.is_cpu else y.clone()  # on a GPU, an overlap would be a race

        self.one_of(
            lambda: x.__setitem__(self.part(x), self.number(x)),
            lambda: x.__setitem__((*before, self.distinct_places(x, axis)), self.number(x)),
            lambda: x.__setitem__((0, [0, -1]), self.number(x)),
            lambda: x.__setitem__(self.anywhere(self.mask(x.shape[:2]).cpu()), self.number(x)),
            lambda: x.masked_fill_(self.mask(x.shape), self.number(x)),
            lambda: x.fill_(self.number(x)),
            lambda: x.copy_(source(self.peer(x))),
            lambda: x.narrow(axis, 1, rest).copy_(source(x.narrow(axis, 0, rest))),
            lambda: x[..., :1].copy_(x[..., -1:]),
            lambda: x.copy_(source(other[:1, :1, :1, :1])) if other.dtype == x.dtype else None,
            lambda: x.neg_(),
        )

    def loop(self, x):
        y, steps = small(x).clone(), self.rng.choices([5, 12, 40], [6, 3, 1])[0]

        def add_patches():
            for _ in range(steps):
                part = self.part(y)
                y[part] += self.constant(y[part].shape, y.dtype)
            return small(y)

        def fill_rows():
            for i in range(steps):
                y[:, :, (i + 1) % y.shape[2]] = y[:, :, i % y.shape[2]].flip(-1)
            return y

        def diffuse():
            u = y
            for _ in range(steps // 3):
                u = (u.roll(1, 2) + u.roll(-1, 3) - u).fmod(4)
            return small(u)

        def add_at_points():
            for _ in range(steps):
                rows, columns = self.places(y, 2, (2, 1)) // 2, self.places(y, 3, (2,)) // 3
                terms = self.constant((2, 2, 1, 1), y.dtype)
                y.permute(2, 3, 0, 1).index_put_([rows, columns], terms, accumulate=True)
            return small(y)

        return self.one_of(add_patches, add_at_points, fill_rows, diffuse)

    def observe(self, x):
        first, last = x[0, 0, 0, 0], x[-1, -1, -1, -1]
        seen = self.one_of(
            lambda: torch.tensor([first, last]),
            lambda: torch.tensor(x[0, 0].tolist()),
            lambda: torch.tensor(last.item()),
            lambda: torch.tensor(x.untyped_storage().nbytes()),
            lambda: torch.tensor(x.numpy(force=True)),
        )
        self.seen.append(seen)


def signs_of_zeros(x):
    return x.signbit() & (x == 0) if x.is_floating_point() else x


def compare(seed, device):
    plain, rng = Program(seed, device), random.Random(-seed)
    want = plain.run()
    gc.collect()
    gc.freeze()  # Each budget scans the heap, and the caches of earlier programs make that slow.
    (pieces,) = rng.choices([2, 4, 8, 32], [50, 35, 13, 2])  # the time grows with their number
    tile, room = plain.variables[0].nbytes * 4 // (3 * pieces), rng.choice([None, None, 0, 2000])
    per_slice = rng.choice([0, 1 << 30])  # so that few indices become slices, or never do
    slicing = mock.patch.multiple(subscript, _BYTES_PER_READ=per_slice, _BYTES_PER_WRITE=per_slice)
    with slicing, tiled(max(tile, 16), room=room, device=device) as run:
        program = Program(seed, device)
        got = program.run()
    assert program.log == plain.log, f"program {seed}"  # the line of each step, and its error
    torch.testing.assert_close(
        [got, [*map(signs_of_zeros, got)]], [want, [*map(signs_of_zeros, want)]],
        rtol=0, atol=0, equal_nan=True, msg=lambda text: f"program {seed}, {plain.log}: {text}",
    )  # fmt: skip
    return bool(run.report().ops_tiled)


def test_a_type_that_only_an_axis_of_length_one_can_have():
    x = torch.ones(1, 40, 40, dtype=torch.uint16)
    with tiled():
        got = x.clone().argmax(0)
    assert torch.equal(got, x.argmax(0))


@pytest.mark.parametrize("first", range(FIRST, FIRST + PROGRAMS, BATCH))
def test_programs(first, device):
    assert sum(compare(seed, device) for seed in range(first, first + BATCH)) > BATCH // 2
