"""Each statement and primitive of the IR, on every device."""

import numpy as np
import pytest

from fusile import _dtypes as dt
from fusile._compiler import ir
from fusile._compiler.builder import Builder

INTEGERS = (*dt.SIGNED, *dt.UNSIGNED)
GROUP = (64, 1, 1)


def edge_pairs(dtype):
    """64 pairs: every combination of eight awkward values."""
    if dtype.kind == "f":
        info = np.finfo(dtype)
        values = [0.0, -0.0, 1.1, -3.3, info.max, info.smallest_subnormal, np.inf, np.nan]
    else:
        info = np.iinfo(dtype)
        values = [0, 1, 3, 100, info.min, info.max, info.max - 2, info.min + info.max // 3]
    return [side.ravel() for side in np.meshgrid(*[np.array(values, dtype)] * 2)]


def check_columns(run, cases):
    """`cases(b, column)` yields (label, scalar, expected), and `column` makes a scalar of 64 values."""
    b = Builder("columns", group=GROUP)
    i, arrays, results = b.global_id(), [], {}

    def column(values):
        arrays.append(values)
        return b.buffer(dt.canonical(values.dtype))[i]

    for label, scalar, expected in list(cases(b, column)):
        results.setdefault(scalar.dtype, []).append((label, scalar, expected))
    for dtype, rows in results.items():
        out = b.buffer(dtype)
        arrays.append(np.zeros((len(rows), 64), dtype))
        for row, (_, scalar, _) in enumerate(rows):
            out[i + 64 * row] = scalar
    outputs = run(b.finish(), arrays)[-len(results) :]
    for output, rows in zip(outputs, results.values(), strict=True):
        for found, (label, _, expected) in zip(output, rows, strict=True):
            np.testing.assert_array_equal(found, expected, err_msg=label)
            zeros = found == 0
            assert (np.signbit(found) == np.signbit(expected))[zeros].all(), label


def test_integer_primitives_wrap(run):
    def cases(b, column):
        for dtype in INTEGERS:
            x, y = edge_pairs(dtype)
            bits = 8 * dtype.itemsize
            count, divisor = y % dtype.type(bits), np.where(y == 0, dtype.type(7), y)
            p, q, c, d = map(column, (x, y, count, divisor))
            table = {
                "add": ((p, q), x + y),
                "sub": ((p, q), x - y),
                "mul": ((p, q), x * y),
                "neg": ((p,), -x),
                "div": ((p, d), (x - np.fmod(x, divisor)) // divisor),
                "rem": ((p, d), np.fmod(x, divisor)),
                "min": ((p, q), np.minimum(x, y)),
                "max": ((p, q), np.maximum(x, y)),
                "and": ((p, q), x & y),
                "or": ((p, q), x | y),
                "xor": ((p, int(np.iinfo(dtype).min)), x ^ np.iinfo(dtype).min),
                "not": ((p,), ~x),
                "shl": ((p, c), x << count),
                "shr": ((p, c), x >> count),
                "popcount": ((p,), np.bitwise_count(x.view(f"u{dtype.itemsize}"))),
                "eq": ((p, q), x == y),
                "ne": ((p, int(np.iinfo(dtype).max)), x != np.iinfo(dtype).max),
                "lt": ((p, q), x < y),
                "le": ((p, q), x <= y),
            }
            if dtype in (dt.uint32, dt.uint64):
                table["mulhi"] = (p, q), (x.astype(object) * y.astype(object) >> bits).astype(dtype)
            for name, (operands, expected) in table.items():
                yield f"{name} {dtype}", b.primitive(name, *operands), expected
            yield f"overflow {dtype}", b.primitive("lt", p, b.primitive("add", p, 1)), x < x + 1

    check_columns(run, cases)


@pytest.mark.parametrize("dtype", [dt.float32, dt.float64])
def test_float_primitives_round_once_each(run, dtype):
    def cases(b, column):
        x, y = edge_pairs(dtype)
        whole = np.arange(64, dtype=dtype)
        p, q, w = map(column, (x, y, whole))
        yield "add", p + q, x + y
        yield "div", p / q, x / y
        yield "neg", -p, -x
        yield "fma", b.primitive("fma", w, w, -2.0), whole * whole - 2
        yield "no contraction", p * q - column(x * y), x * y - x * y
        yield "select", b.select(p < q, p, q), np.where(x < y, x, y)
        yield "logic", (p <= q) ^ ~(p != q) | (p == q), (x <= y) ^ ~(x != y) | (x == y)
        yield (
            "bits",
            b.primitive("bitcast", w, dtype=dt.canonical(f"i{dtype.itemsize}")),
            whole.view(f"i{dtype.itemsize}"),
        )
        for name in ("fabs", "sqrt", "floor", "ceil", "trunc", "rint"):
            yield name, b.call(name, p), getattr(np, name)(x)
        for name in ("fmod", "nextafter"):
            yield name, b.call(name, p, q), getattr(np, name)(x, y)
        for value in (*x[:8], -np.inf, 0.1, 1e22):
            yield (
                f"literal {value}",
                b.primitive("neg", b.constant(value, dtype)),
                np.full(64, -dtype.type(value)),
            )

    with np.errstate(all="ignore"):
        check_columns(run, cases)


def test_conversions(run):
    def cases(b, column):
        dtypes = (dt.bool_, *INTEGERS, dt.float32, dt.float64)
        for source in dtypes:
            x = edge_pairs(source)[0] if source in INTEGERS else (np.arange(64) * 1.9).astype(source)
            p = column(x)
            for target in dtypes:
                yield f"{source} to {target}", b.primitive("convert", p, dtype=target), x.astype(target)

    check_columns(run, cases)


@pytest.mark.parametrize("dtype", dt.HALVES)
def test_half_precision_conversions(run, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        ties = exact / 2 + np.roll(exact, -1) / 2
        wide = np.stack([exact * 1.001, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        expected = wide.astype(dtype).astype(np.float32)
    b = Builder("halves", group=GROUP)
    halves, widened, floats, rounded = (b.buffer(each) for each in (dtype, dt.float32, dt.float32, dtype))
    i = b.global_id()
    widened[i] = halves[i]
    rounded.store(4 * i, floats.load(4 * i, 4))
    found = run(
        b.finish(), [every, np.zeros_like(exact), wide, np.zeros(wide.shape, dtype)], grid=(1024, 1, 1)
    )
    np.testing.assert_array_equal(found[1], exact)
    np.testing.assert_array_equal(found[3].astype(np.float32), expected)


def test_vector_accesses_keep_their_order(run):
    b = Builder("vectors", group=(4, 1, 1))
    i, arrays = b.global_id(), []
    for dtype in (*INTEGERS, dt.float32, dt.float64):
        for count in (n for n in (2, 4, 8, 16) if n * dtype.itemsize <= 16):
            data, shared, local = b.buffer(dtype), b.shared(dtype, 4 * count), b.local(dtype, count)
            shared.store(i * count, data.load(i * count, count))
            local.store(0, shared.load(i * count, count))
            data.store(i * count, local.load(0, count)[::-1])
            arrays.append((np.arange(4 * count).reshape(4, count) * 37 - 90).astype(dtype))
    for found, given in zip(run(b.finish(), arrays), arrays, strict=True):
        np.testing.assert_array_equal(found, given[:, ::-1])


def test_scalars_are_laid_out_like_a_struct(run):
    dtypes = [dt.int32, dt.float64, dt.float32, dt.uint32, dt.uint32, dt.int64, dt.int8]
    values = [-1, 2.5, 3.5, 4, 2**32 - 1, -(2**40), -7]
    b = Builder("scalars", group=(1, 1, 1))
    out = b.buffer(dt.float64)
    for i, dtype in enumerate(dtypes):
        out[i] = b.parameter(dtype)
    assert run(b.finish(), [np.zeros(7)], values)[0].tolist() == values


@pytest.mark.parametrize("stated", [True, False])
def test_positions(run, stated):
    grid, group = (2, 3, 2), (4, 1, 3)
    b = Builder("positions", group=group if stated else None)
    out = b.buffer(dt.int32)
    x, y, z = (b.global_id(axis) for axis in range(3))
    width, height = (b.position("group_count", axis) * b.position("group_size", axis) for axis in range(2))
    out[(z * height + y) * width + x] = 100 * z + 10 * y + x
    (found,) = run(b.finish(), [np.zeros((6, 3, 8), np.int32)], grid=grid, group=group)
    np.testing.assert_array_equal(found, np.tensordot([100, 10, 1], np.indices(found.shape), 1))


def test_leaving_loops_and_blocks(run):
    def reference(n):
        total = 0
        for i in range(1, 20, 2):
            if i % 3 == 0:
                continue
            for j in range(i):
                if j == 5:
                    break
                total += j if i < 10 else 2
                if total > n:
                    return total
        return -total

    b = Builder("leave", group=GROUP)
    out, n, total = b.buffer(dt.int32), b.global_id(), b.variable(0, dt.int32)
    with b.block() as function:
        with b.range(1, 20, 2, unroll=2) as i, b.block() as iteration:
            with b.when(i % 3 == 0):
                b.leave(iteration)
            j = b.variable(0, dt.int32)
            with b.loop() as inner:
                with b.when((j == 5) | (j == i)):
                    b.leave(inner)
                with b.when(i < 10) as branch:
                    total.set(total + j)
                with b.otherwise(branch):
                    total.set(total + 2)
                with b.when(total > n):
                    b.leave(function)
                j.set(j + 1)
        total.set(-total)
    out[n] = total
    (found,) = run(b.finish(), [np.zeros(128, np.int32)], grid=(2, 1, 1))
    assert found.tolist() == [reference(n) for n in range(128)]


def test_an_item_that_assigns_to_an_argument_changes_only_its_own(run):
    b = Builder("assign", group=GROUP)
    out, n = b.buffer(dt.int32), b.parameter(dt.int32)
    b.add_statement(ir.Compute(n.operand, "add", (n.operand, b.global_id().operand)))
    out[b.global_id()] = n
    assert run(b.finish(), [np.zeros(64, np.int32)], [5])[0].tolist() == list(range(5, 69))


def test_aliased_buffers_see_each_others_writes(run):
    b = Builder("aliased", group=(1, 1, 1))
    b.kernel.aliased = True
    x, y = b.buffer(dt.int32), b.buffer(dt.int32)
    before = y[0]
    x[0] = 7
    x[1] = y[0] + before
    assert run(b.finish(), [np.ones(2, np.int32)] * 2)[0].tolist() == [7, 8]


@pytest.mark.parametrize("space", ["global", "shared"])
def test_atomics(run, space):
    b = Builder("atomics", group=GROUP)
    i, arrays, expected = b.global_id(), [], []
    cells = []
    for dtype in (dt.int32, dt.uint32, dt.int64, dt.uint64, dt.float32, dt.float64):
        data, olds = b.buffer(dtype), b.buffer(dtype)
        cells.append((data, b.shared(dtype, 64) if space == "shared" else data, olds))
        cells[-1][1][i] = data[i]
        arrays += [np.full(64, 5, dtype), np.zeros(64, dtype)]
    b.barrier()
    for data, cell, olds in cells:
        x, value = (np.arange(64) - 9).astype(data.dtype), (i - 9).astype(data.dtype)
        kinds = {"add": np.add}
        if data.dtype.kind != "f":
            kinds |= {"min": np.minimum, "max": np.maximum}
            kinds |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
            cell.atomic("cas", 6, 5, 77)
            cell.atomic("cas", 7, 4, 77)
        for place, kind in enumerate(kinds):
            cell.atomic(kind, place, value)
        olds[i] = cell.atomic("exchange", 8, value)
        expected.append((x, [ufunc.reduce(x, initial=5, dtype=x.dtype) for ufunc in kinds.values()]))
    b.barrier()
    for data, cell, _ in cells:
        data[i] = cell[i]
    found = run(b.finish(), arrays)
    for data, olds, (x, totals) in zip(found[::2], found[1::2], expected, strict=True):
        assert data[: len(totals)].tolist() == totals
        assert sorted([*olds, data[8]]) == sorted([*x, 5])
        assert data.dtype.kind == "f" or data[6:8].tolist() == [77, 5]


def test_atomics_on_the_bits_of_floats(run):
    b = Builder("bits", group=GROUP)
    data = b.buffer(dt.float32)
    bits = b.primitive("bitcast", b.global_id().astype(dt.float32), dtype=dt.int32)
    first = ir.Literal(dt.int32, 0)
    b.add_statement(ir.Atomic(ir.Register(dt.int32), "max", data.buffer, first, (bits.operand,), bits=True))
    assert run(b.finish(), [np.ones(1, np.float32)], grid=(3, 1, 1))[0] == 191


AWKWARD = [
    *["int", "kernel", "threadIdx", "get_local_id", "printf", "M_PI", "M_PI_2", "__global__", "NAN", "t1"],
    *["x", "x", "x2", "x_", "args", "entry", "scalars", "1st", "größe", "变量", "_", "", "a" * 500],
    *['"', "'", "%s%n", "a\nb", "a\rb", "*/", "/*", "\\", "??/", "\\ ", "\0", "\ud800", "#error"],
]


def test_names_and_comments_stay_text(run):
    b = Builder('*/ "größe"\n%s' + "k" * 300, group=(1, 1, 1))
    total, arrays = b.variable(0, dt.int32), []
    for name in AWKWARD:
        b.add_statement(ir.Comment(name))
        total.set(b.variable(b.parameter(dt.int32, name) + total, name=name))
        local = b.local(dt.int32, 1, name)
        local[0] = total
        b.buffer(dt.int32, name)[0] = local[0]
        arrays.append(np.zeros(1, np.int32))
    found = run(b.finish(), arrays, [1] * len(AWKWARD))
    assert np.concatenate(found).tolist() == list(range(1, len(AWKWARD) + 1))


def test_print(run, capfd):
    b = Builder("say", group=(1, 1, 1))
    out, words = b.buffer(dt.int32), '100% "größe" \\n %s */ ??/\n'
    numbers = [
        (-3, dt.int8),
        (2**64 - 1, dt.uint64),
        (-(2**40), dt.int64),
        (0.5, dt.float32),
        (True, dt.bool_),
    ]
    pieces = [piece for number in numbers for piece in (" ", b.constant(*number).operand)]
    b.add_statement(ir.Print((words, *pieces)))
    b.add_statement(ir.Print((out[0].operand,) * 40))
    run(b.finish(), [np.full(1, 7, np.int32)])
    assert capfd.readouterr().out == f"{words} -3 {2**64 - 1} {-(2**40)} 0.5 1\n{'7' * 40}\n"


def test_shuffle(run, device):
    if not device._engine.limits.warp:
        pytest.skip("the device has no warps")

    def cases(b, column):
        for dtype in (dt.bool_, *INTEGERS, dt.float16, dt.float32, dt.float64):
            x = (np.arange(64) % 7 - 2).astype(dtype)
            yield str(dtype), b.shuffle(column(x), 5), x[np.arange(64) ^ 5]

    check_columns(run, cases)


@pytest.mark.parametrize("culprit", [0, 13, 66])
def test_a_fault_carries_its_site_and_details(run, culprit):
    b = Builder("fault", group=(67, 1, 1))
    out, i = b.buffer(dt.float32), b.global_id()
    with b.when(i == b.parameter(dt.int32)):
        b.fault(lambda details: IndexError(*details[:2]), i, -(2**40))
    with b.when(out[i] > 0):
        b.fault(lambda details: ValueError(), 1, 2, 3)
    out[i] = i
    with pytest.raises(IndexError) as caught:
        run(b.finish(), [np.zeros(67, np.float32)], [culprit])
    assert caught.value.args == (culprit, -(2**40))
