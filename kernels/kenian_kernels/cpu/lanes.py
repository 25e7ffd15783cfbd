# mypy: disable-error-code="untyped-decorator"
"""Explicit SIMD vectors and raw pointers for Numba.

LLVM vectorizes a sum only if it may reorder it, and the order then depends on the run-time
addresses of the arrays. Sixteen explicit lanes fix the order, need no fast-math, and so give the
same bits at any tensor address.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16

# Numba has no 16-bit floats, so pointers to them use two integer types.
BFLOAT16, FLOAT16 = types.uint16, types.int16

_INT32 = ir.IntType(32)
_PREFETCH_BYTES = _INT32(512)  # a prefetch past the end of a tensor cannot fault
_READ_INTO_DATA_CACHE = _INT32(0), _INT32(3), _INT32(1)


def _make_vector_type(element: Any) -> Any:
    return ir.VectorType(element, WIDTH)


class Lanes(types.Type):  # type: ignore[misc]
    """`WIDTH` floats in registers. `+`, `-`, `*` and `/` take lanes and float64 scalars."""

    def __init__(self, storage_type: Any) -> None:
        self.element = types.float64 if storage_type == types.float64 else types.float32
        super().__init__(f"Lanes({self.element})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(
            manager, lanes, _make_vector_type(manager.lookup(lanes.element).get_value_type())
        )


def _emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(_make_vector_type(scalar.type)(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, _make_vector_type(_INT32)([0] * WIDTH))


def _emit_tail_mask(builder: Any, remaining: Any) -> Any:
    indices = _make_vector_type(_INT32)(list(range(WIDTH)))
    return builder.icmp_signed("<", indices, _emit_splat(builder, builder.trunc(remaining, _INT32)))


def _emit_call(builder: Any, name: str, return_type: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def _define_arithmetic(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    def infer_type(a: Any, b: Any) -> Any:
        return next((operand for operand in (a, b) if isinstance(operand, Lanes)), None)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = signature.return_type.element
        operands = [
            value
            if isinstance(value_type, Lanes)
            else _emit_splat(builder, context.cast(builder, value, value_type, element))
            for value, value_type in zip(values, signature.args, strict=True)
        ]
        return getattr(builder, instruction)(*operands)

    type_callable(operation)(lambda context: infer_type)
    for operand_types in ((Lanes, Lanes), (Lanes, types.Float), (types.Float, Lanes)):
        lower_builtin(operation, *operand_types)(emit_code)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")


@intrinsic
def cast_pointer(typing: Any, address: Any, prototype: Any) -> Any:
    """Cast `address` to a pointer to `prototype`, a NumPy scalar type, or to its pointer type."""
    value_type = (
        prototype
        if isinstance(prototype, types.CPointer)
        else types.CPointer(prototype.instance_type)
    )

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cast = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return cast(values[0], context.get_value_type(value_type))

    return value_type(address, prototype), emit_code


@intrinsic
def cast_state_pointer(typing: Any, address: Any, param: Any) -> Any:
    """Cast `address` to a pointer to the state dtype of the parameter that `param` points to."""
    value_type = types.CPointer(Lanes(param.dtype).element)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(value_type))

    return value_type(address, param), emit_code


@intrinsic
def offset_pointer(typing: Any, start: Any, count: Any) -> Any:
    """Return `start` advanced by `count` elements."""
    return start(start, types.int64), lambda _, builder, __, args: builder.gep(args[0], args[1:])


@intrinsic
def fetch_and_increment(typing: Any, counter: Any) -> Any:
    """Atomically increment an int64, and return its previous value."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), emit_code


def _emit_vector_access(
    builder: Any, start: Any, index: Any, end: Any
) -> tuple[Any, Any, Any, str]:
    """Return the vector's pointer, whether it ends before `end`, its mask and its LLVM suffix."""
    element = start.type.pointee
    remaining = builder.sub(end, index)
    is_full = builder.icmp_signed(">=", remaining, remaining.type(WIDTH))
    vector_pointer = builder.bitcast(
        builder.gep(start, [index]), _make_vector_type(element).as_pointer()
    )
    mask = _emit_tail_mask(builder, remaining)
    return vector_pointer, is_full, mask, f"v{WIDTH}{element.intrinsic_name}.p0"


@intrinsic
def load_lanes(typing: Any, start: Any, index: Any, end: Any) -> Any:
    """Load `WIDTH` elements at `index`; lanes at or past `end` are 0."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector_pointer, is_full, mask, suffix = _emit_vector_access(builder, *values)
        value_type = vector_pointer.type.pointee
        slot = cgutils.alloca_once(builder, value_type)
        with builder.if_else(is_full, likely=True) as (then, otherwise):
            with then:
                builder.store(builder.load(vector_pointer, align=1), slot)
                prefetch_address = builder.gep(
                    builder.bitcast(vector_pointer, cgutils.voidptr_t), [_PREFETCH_BYTES]
                )
                arguments = prefetch_address, *_READ_INTO_DATA_CACHE
                _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)
            with otherwise:
                name = f"llvm.masked.load.{suffix}"
                operands = vector_pointer, _INT32(1), mask, value_type(None)
                builder.store(_emit_call(builder, name, value_type, *operands), slot)
        bits, floats = builder.load(slot), _make_vector_type(ir.FloatType())
        if start.dtype == BFLOAT16:
            widened = builder.zext(bits, _make_vector_type(_INT32))
            return builder.bitcast(builder.shl(widened, _emit_splat(builder, _INT32(16))), floats)
        if start.dtype == FLOAT16:
            return builder.fpext(builder.bitcast(bits, _make_vector_type(ir.HalfType())), floats)
        return bits

    return Lanes(start.dtype)(start, types.int64, types.int64), emit_code


def _round_to_bfloat16(builder: Any, floats: Any) -> Any:
    def splat_constant(value: int) -> Any:
        return _make_vector_type(_INT32)([value] * WIDTH)

    bits = builder.bitcast(floats, _make_vector_type(_INT32))
    odd = builder.and_(builder.lshr(bits, splat_constant(16)), splat_constant(1))  # ties to even
    rounded = builder.lshr(
        builder.add(bits, builder.add(odd, splat_constant(0x7FFF))), splat_constant(16)
    )
    is_nan = builder.fcmp_unordered("uno", floats, floats)
    return builder.trunc(
        builder.select(is_nan, splat_constant(0x7FC0), rounded), _make_vector_type(ir.IntType(16))
    )


@intrinsic
def store_lanes(typing: Any, lanes: Any, start: Any, index: Any, end: Any) -> Any:
    """Store `lanes` at `index`, skipping elements at or past `end`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = values[0]
        vector_pointer, is_full, mask, suffix = _emit_vector_access(builder, *values[1:])
        if start.dtype == BFLOAT16:
            bits = _round_to_bfloat16(builder, bits)
        elif start.dtype == FLOAT16:
            halves = builder.fptrunc(bits, _make_vector_type(ir.HalfType()))
            bits = builder.bitcast(halves, vector_pointer.type.pointee)
        with builder.if_else(is_full, likely=True) as (then, otherwise):
            with then:
                builder.store(bits, vector_pointer, align=1)
            with otherwise:
                name = f"llvm.masked.store.{suffix}"
                _emit_call(builder, name, ir.VoidType(), bits, vector_pointer, _INT32(1), mask)
        return context.get_dummy_value()

    return types.none(lanes, start, types.int64, types.int64), emit_code


@intrinsic
def create_zero_lanes(typing: Any, prototype: Any) -> Any:
    """Return zeros of the type that `load_lanes` returns for the pointer `prototype`."""
    value_type = Lanes(prototype.dtype)
    return value_type(prototype), lambda context, *_: context.get_value_type(value_type)(None)


@intrinsic
def mask_lanes(typing: Any, lanes: Any, count: Any) -> Any:
    """Return `lanes` with all but the first `count` set to 0."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(_emit_tail_mask(builder, values[1]), values[0], values[0].type(None))

    return lanes(lanes, types.int64), emit_code


@intrinsic
def compute_sqrt(typing: Any, lanes: Any) -> Any:
    """Return the square root of each lane."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value_type = values[0].type
        return _emit_call(
            builder, f"llvm.sqrt.v{WIDTH}{value_type.element.intrinsic_name}", value_type, *values
        )

    return lanes(lanes), emit_code


@intrinsic
def sum_lanes(typing: Any, lanes: Any) -> Any:
    """Return the sum of the lanes as a float64, by a pairwise tree reduction."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums, half = values[0], WIDTH // 2
        while half:
            partners = _make_vector_type(_INT32)([lane ^ half for lane in range(WIDTH)])
            sums, half = builder.fadd(sums, builder.shuffle_vector(sums, sums, partners)), half // 2
        first = builder.extract_element(sums, _INT32(0))
        return context.cast(builder, first, lanes.element, types.float64)

    return types.float64(lanes), emit_code
