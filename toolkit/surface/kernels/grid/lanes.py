"""Explicit SIMD for Numba, whose own vectoriser gives up on loops that index a table.

benchmarks/lanes.py measures the gain over ordinary Numba.
The vectors lower to LLVM's portable instructions. Arithmetic takes the type of its vector operand, a float32 or a
uint32. Arrays are flat and contiguous, and no index is checked.

Numba's cache does not watch this file: after a change here, delete the package's `__pycache__`.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = binding.get_host_cpu_features()
LANES = 16 if _FEATURES.get("avx512f") else 8
# Gather instructions halve the time of a look-up on Intel's CPUs from Sapphire Rapids on, which this feature marks.
# On earlier ones, a microcode fix has made them slow.
_FAST_GATHERS = bool(_FEATURES.get("avx512fp16"))
_INT, _FLOAT = ir.IntType(32), ir.FloatType()
_PAIR = ir.VectorType(_FLOAT, 2)
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)  # a pair moves as one double


class _Lanes(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


_FLOATS, _UINTS = _Lanes(types.float32), _Lanes(types.uint32)


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT if kind == _FLOATS else _INT, LANES))


def _shuffle(builder: Any, a: Any, b: Any, order: Any) -> Any:
    order = list(order)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _broadcast(context: Any, builder: Any, value: Any, given: types.Type, wanted: _Lanes) -> Any:
    if isinstance(given, _Lanes):
        return value
    empty = ir.Constant(context.get_value_type(wanted), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, wanted.dtype), _INT(0))
    return _shuffle(builder, first, empty, [0] * LANES)


def _binary(floats: Callable | None, uints: Callable | None) -> Any:
    """From functions of (builder, a, b). One operand may be a scalar."""

    @intrinsic
    def apply(typing: Any, a: types.Type, b: types.Type) -> Any:
        kind = a if isinstance(a, _Lanes) else b
        emit = floats if kind == _FLOATS else uints

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            assert emit is not None
            return emit(builder, *(_broadcast(context, builder, *x, kind) for x in zip(values, (a, b), strict=True)))

        return kind(a, b), generate

    return apply


def _define(symbol: Callable, floats: Callable | None, uints: Callable | None) -> None:
    apply = _binary(floats, uints)
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if _Lanes in (type(a), type(b)) else None)


_define(operator.add, ir.IRBuilder.fadd, ir.IRBuilder.add)
_define(operator.sub, ir.IRBuilder.fsub, ir.IRBuilder.sub)
_define(operator.mul, ir.IRBuilder.fmul, ir.IRBuilder.mul)
_define(operator.xor, None, ir.IRBuilder.xor)
_define(operator.and_, None, ir.IRBuilder.and_)
# Where `a` is NaN, these two give `b`.
at_least = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b), None)
at_most = _binary(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b),
    lambda builder, a, b: builder.select(builder.icmp_unsigned("<", a, b), a, b),
)
equal = _binary(lambda builder, a, b: builder.uitofp(builder.fcmp_ordered("==", a, b), a.type), None)


@intrinsic
def whole_and_fraction(typing: Any, x: types.Type) -> Any:
    """Of floats from 0 to 2³¹."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = builder.fptosi(values[0], context.get_value_type(_UINTS))
        fraction = builder.fsub(values[0], builder.sitofp(whole, values[0].type))
        return context.make_tuple(builder, signature.return_type, [whole, fraction])

    return types.Tuple([_UINTS, _FLOATS])(x), generate


def _address(context: Any, builder: Any, kind: types.Array, array: Any, index: Any, of: ir.Type) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), of.as_pointer())


@intrinsic
def load(typing: Any, array: types.Array, start: types.Type, count: types.Type) -> Any:
    """Floats from `start` on. If `count` is less than the lanes, the others are 0."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(_FLOATS)
        source = _address(context, builder, array, values[0], values[1], vector)
        result = cgutils.alloca_once(builder, vector)
        with builder.if_else(builder.icmp_signed(">=", values[2], values[2].type(LANES)), likely=True) as (full, short):
            with full:
                builder.store(builder.load(source, align=4), result)
            with short:
                partial = cgutils.alloca_once_value(builder, vector(None))
                cgutils.raw_memcpy(builder, partial, source, values[2], 4)
                builder.store(builder.load(partial), result)
        return builder.load(result)

    return _FLOATS(array, types.intp, types.intp), generate


@intrinsic
def store(typing: Any, array: types.Array, start: types.Type, count: types.Type, floats: types.Type) -> Any:
    """The inverse of `load`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = _address(context, builder, array, values[0], values[1], values[3].type)
        with builder.if_else(builder.icmp_signed(">=", values[2], values[2].type(LANES)), likely=True) as (full, short):
            with full:
                builder.store(values[3], target, align=4)
            with short:
                cgutils.raw_memcpy(builder, target, cgutils.alloca_once_value(builder, values[3]), values[2], 4)

    return types.void(array, types.intp, types.intp, floats), generate


def _row_addresses(context: Any, builder: Any, kind: types.Array, table: Any, rows: Any) -> list[Any]:
    first = _address(context, builder, kind, table, _INT(0), _PAIR)
    indices = (builder.zext(builder.extract_element(rows, _INT(lane)), ir.IntType(64)) for lane in range(LANES))
    return [builder.gep(first, [index]) for index in indices]


@intrinsic
def prefetch_pairs(typing: Any, table: types.Array, rows: types.Type) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for address in _row_addresses(context, builder, table, *values):
            address = builder.bitcast(address, ir.IntType(8).as_pointer())
            kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
            for_reading, to_all_caches, data = _INT(0), _INT(3), _INT(1)
            function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
            builder.call(function, [address, for_reading, to_all_caches, data])

    return types.void(table, rows), generate


def _load_each(context: Any, builder: Any, kind: types.Array, table: Any, rows: Any) -> Any:
    pairs = _DOUBLES(ir.Undefined)
    for lane, address in enumerate(_row_addresses(context, builder, kind, table, rows)):
        pair = builder.load(builder.bitcast(address, _DOUBLES.element.as_pointer()), align=4)
        pairs = builder.insert_element(pairs, pair, _INT(lane))
    return pairs


def _gather(context: Any, builder: Any, kind: types.Array, table: Any, rows: Any) -> Any:
    first, wide = (
        _address(context, builder, kind, table, _INT(0), _DOUBLES.element),
        ir.VectorType(ir.IntType(64), LANES),
    )
    base = builder.insert_element(wide(ir.Undefined), builder.ptrtoint(first, wide.element), _INT(0))
    offsets = builder.mul(builder.zext(rows, wide), wide([8] * LANES))
    addresses = builder.add(_shuffle(builder, base, base, [0] * LANES), offsets)
    alignment, every_lane = _INT(4), ir.VectorType(ir.IntType(1), LANES)([1] * LANES)
    arguments = [builder.inttoptr(addresses, ir.VectorType(first.type, LANES)), alignment, every_lane, _DOUBLES(None)]
    signature = ir.FunctionType(_DOUBLES, [argument.type for argument in arguments])
    name = f"llvm.masked.gather.v{LANES}f64.v{LANES}p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def read_pairs(typing: Any, table: types.Array, rows: types.Type) -> Any:
    """Both columns of a table of pairs, at `rows`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = (_gather if _FAST_GATHERS else _load_each)(context, builder, table, *values)
        both = builder.bitcast(pairs, ir.VectorType(_FLOAT, 2 * LANES))
        columns = [_shuffle(builder, both, both, range(column, 2 * LANES, 2)) for column in (0, 1)]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(_FLOATS, 2)(table, rows), generate


def _through_memory(builder: Any, vector: Any, of: ir.Type) -> Iterator[Any]:
    """Each lane's part of a vector. Loading it from the stack is cheaper than the shuffles that would extract it."""
    place = cgutils.alloca_once(builder, vector.type)
    builder.store(vector, place)
    builder.asm(ir.FunctionType(ir.VoidType(), [place.type]), "", "r,~{memory}", [place], True)  # or LLVM would shuffle
    first = builder.bitcast(place, of.as_pointer())
    return (builder.load(builder.gep(first, [_INT(lane)]), align=4) for lane in range(LANES))


@intrinsic
def add_to_pairs(typing: Any, table: types.Array, rows: types.Type, firsts: types.Type, seconds: types.Type) -> Any:
    """For tuples of rows, and of what their two columns gain. It goes lane by lane, so rows may repeat."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start, paired = _address(context, builder, table, values[0], _INT(0), _PAIR), []
        for row, first, second in zip(*(cgutils.unpack_tuple(builder, each) for each in values[1:]), strict=True):
            both = _shuffle(builder, first, second, [n // 2 + n % 2 * LANES for n in range(2 * LANES)])
            paired.append((_through_memory(builder, row, _INT), _through_memory(builder, both, _PAIR)))
        for indices, pairs in paired * LANES:
            address = builder.gep(start, [builder.zext(next(indices), ir.IntType(64))])
            builder.store(builder.fadd(builder.load(address, align=4), next(pairs)), address, align=4)

    return types.void(table, rows, firsts, seconds), generate
