"""A parallel loop for kernels. With `prange`, Numba would optimise all that a kernel calls three more times."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def in_parallel(typing: Any, task: Any, count: Any, arguments: Any) -> Any:
    """Call the helper `task(index, count, *arguments)` for each index below `count`, on Numba's threads.

    Call `match_torch_threads` before the kernel. As in a `prange` loop, a task's exception would be lost.
    """
    call = typing.resolve_function_type(task, (types.intp, types.intp, *arguments), {})
    compiled = task.dispatcher.overloads[call.args]

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        word, pointer, module = cgutils.intp_t, cgutils.voidptr_t, builder.module
        total = context.cast(builder, values[1], count, types.intp)
        packed = cgutils.make_anonymous_struct(builder, cgutils.unpack_tuple(builder, values[2], len(arguments)))
        for index, kind in enumerate(arguments):
            if isinstance(kind, types.Array):  # without its owner, for whose reference count threads would contend
                packed = builder.insert_value(packed, packed.type.elements[index].elements[0](None), [index, 0])
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [total, packed]))

        # The pool runs a ufunc's inner loop over a part of an array. That of one-byte items from address 1 counts up.
        kind = ir.FunctionType(ir.VoidType(), [word.as_pointer(), word.as_pointer(), pointer, shared.type])
        loop = ir.Function(module, kind, module.get_unique_name("parallel_loop"))
        loop.linkage, inner = "internal", ir.IRBuilder(loop.append_basic_block())
        first, length = inner.sub(inner.load(loop.args[0]), word(1)), inner.load(loop.args[1])
        own_total, packed = cgutils.unpack_tuple(inner, inner.load(loop.args[3]), 2)
        with cgutils.for_range(inner, length) as step:
            given = [inner.add(first, step.index), own_total, *cgutils.unpack_tuple(inner, packed, len(arguments))]
            if isinstance(rest := call.args[-1], types.BaseTuple):  # the task has *arguments of its own
                given[-len(rest) :] = [context.make_tuple(inner, rest, given[-len(rest) :])]
            context.call_internal_no_propagate(inner, compiled.fndesc, call, given)
        inner.ret_void()
        context.add_linking_libs([compiled.library])

        def external(name: str, result: ir.Type, *given: ir.Value) -> ir.Value:
            function = cgutils.get_or_insert_function(module, ir.FunctionType(result, [x.type for x in given]), name)
            return builder.call(function, given)

        address, size, stride = (cgutils.alloca_once_value(builder, value) for value in (word(1), total, word(1)))
        pointers = (builder.bitcast(each, pointer) for each in (loop, address, size, stride, shared))
        external("numba_parallel_for", ir.VoidType(), *pointers, word(0), word(1), external("get_num_threads", word))
        return context.get_dummy_value()

    return types.void(task, count, arguments), generate
