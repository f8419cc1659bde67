"""The jaxpr walker: separate what a jaxpr computes from the constants that it computes with.

A `Program` compares by structure and holds no data, so it is the key of compiled code. The jaxpr's
constants and literals, at any depth, become its arguments.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from .private_api import Jaxpr, Literal, is_betaln

CALLS = {"jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"}
CALLBACKS = {"pure_callback", "io_callback", "debug_callback"}
_STATIC_EXPONENTS = (-1, 0.5, 2, 3)
"""XLA replaces `pow` by arithmetic that is many times faster, if it can see these exponents."""


class Instruction(NamedTuple):
    """One equation.

    An operand from 0 up indexes the inputs and then the results of the earlier instructions. A
    negative operand `i` is the constant with index `~i`.
    """

    operation: str
    """The interpreter's rule: "primitive", or the name of a special case."""
    primitive: Any
    params: tuple[tuple[str, Any], ...]
    operands: tuple[int, ...]
    result_avals: tuple[Any, ...]
    bodies: tuple[Program, ...] = ()
    """The sub-programs. Their constants are the first operands, in this order."""
    mantissa_bits: int | None = None
    """If set, float64 operands are first rounded to this precision."""


@dataclasses.dataclass(frozen=True)
class Program:
    """The structure of a jaxpr."""

    constant_avals: tuple[Any, ...]
    """None stands for the function of a callback."""
    input_avals: tuple[Any, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    output_avals: tuple[Any, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.constant_avals, self.input_avals, self.instructions, self.outputs))

    def __hash__(self) -> int:
        return self._hash


def get_operands[Value](
    indices: Sequence[int], constants: Sequence[Value], variables: Sequence[Value]
) -> list[Value]:
    """Look up the signed indices of an instruction's operands, or of a program's outputs."""
    return [constants[~index] if index < 0 else variables[index] for index in indices]


@dataclasses.dataclass(frozen=True)
class EmbeddedJaxprs:
    """A parameter with jaxprs that stay as they are, such as a scatter's update function."""

    value: Any = dataclasses.field(compare=False, repr=False)
    programs: tuple[Program, ...]
    constants: tuple[Hashable, ...]


class ClosedProgram(NamedTuple):
    """A program with its constants: arrays, tracers, and the functions that callbacks call."""

    program: Program
    constants: list[Any]


def convert_jaxpr(jaxpr: Jaxpr, *, with_derivatives: bool) -> ClosedProgram:
    """Return the program of a jaxpr.

    Args:
        jaxpr: The jaxpr, with its constants.
        with_derivatives: Whether to trace custom derivative rules, or to ignore them.
    """
    conversions = _CONVERSIONS[with_derivatives]
    if jaxpr not in conversions:
        conversions[jaxpr] = _convert_equations(jaxpr, with_derivatives)
    return conversions[jaxpr]


# JAX returns the same jaxpr for each call of a jitted function, so each is converted once.
_CONVERSIONS = {flag: weakref.WeakKeyDictionary[Jaxpr, ClosedProgram]() for flag in (False, True)}


def _convert_equations(jaxpr: Jaxpr, with_derivatives: bool) -> ClosedProgram:
    constants, constant_avals = [], []
    indices = {variable: index for index, variable in enumerate(jaxpr.invars)}

    def add_constant(value: Any, aval: Any) -> int:
        constants.append(value)
        constant_avals.append(aval)
        return -len(constants)

    def get_index(atom: Any) -> int:
        return add_constant(atom.val, atom.aval) if isinstance(atom, Literal) else indices[atom]

    num_variables = len(indices)
    for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        indices[variable] = add_constant(value, variable.aval)
    instructions = []
    for equation in jaxpr.eqns:
        operation, params, bodies = _classify_equation(equation, with_derivatives)
        operands = [
            add_constant(value, aval)
            for body in bodies
            for value, aval in zip(body.constants, body.program.constant_avals, strict=True)
        ]
        if operation == "callback":
            operands.append(add_constant(equation.params["callback"], None))
        operands += map(get_index, equation.invars[: 1 if operation == "static_pow" else None])
        avals = tuple(variable.aval for variable in equation.outvars)
        programs = tuple(body.program for body in bodies)
        instructions.append(
            Instruction(operation, equation.primitive, params, tuple(operands), avals, programs)
        )
        for variable in equation.outvars:
            indices[variable] = num_variables
            num_variables += 1
    outputs = tuple(map(get_index, jaxpr.outvars))
    parts: Any = constant_avals, jaxpr.in_avals, instructions, outputs, jaxpr.out_avals
    program = Program(*map(tuple, parts))
    return ClosedProgram(program, constants)


def _classify_equation(
    equation: Any, with_derivatives: bool
) -> tuple[str, tuple[tuple[str, Hashable], ...], Sequence[ClosedProgram]]:
    """Return an equation's operation, its hashable parameters and its sub-programs."""
    name, params = equation.primitive.name, equation.params
    convert = functools.partial(convert_jaxpr, with_derivatives=with_derivatives)
    if name == "jit" and is_betaln(equation):
        return "betaln", (), ()
    if name in CALLS:
        body = convert(params.get("jaxpr") or params["call_jaxpr"])
        if not (name.startswith("custom") and with_derivatives):
            return "call", (), [body]
        try:
            options = (("num_consts", params["num_consts"]),)
            return name.removesuffix("_call"), options, [body, _trace_derivative_rule(equation)]
        except Exception as error:  # A user's rule may raise anything, and need never be used.
            return "nondifferentiable", (("reason", str(error)),), [body]
    if name == "scan":
        options = tuple((key, params[key]) for key in ("length", "reverse", "unroll"))
        # Scanned operands and stacked results have one more axis outside the body than inside it.
        body = params["jaxpr"]
        end, num_carried = (
            sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(*pair, strict=True))
            for pair in ((equation.invars, body.invars), (equation.outvars, body.outvars))
        )
        return "scan", (*options, ("carry", (end - num_carried, end))), [convert(body)]
    if name == "while":
        options = tuple((key, params[key]) for key in ("cond_nconsts", "body_nconsts"))
        return "while", options, [convert(params["cond_jaxpr"]), convert(params["body_jaxpr"])]
    if name == "cond" and params.get("branches_platforms") is None:
        return "cond", (), list(map(convert, params["branches"]))
    if name in CALLBACKS:
        return "callback", tuple(item for item in params.items() if item[0] != "callback"), ()
    exponent = equation.invars[1] if name == "pow" else None
    if isinstance(exponent, Literal) and exponent.val in _STATIC_EXPONENTS:
        return "static_pow", (("exponent", np.asarray(exponent.val).item()),), ()
    return "primitive", tuple((key, _embed_jaxprs(value)) for key, value in params.items()), ()


def _embed_jaxprs(value: Any) -> Hashable:
    items = value if isinstance(value, tuple) else (value,)
    jaxprs = [item for item in items if isinstance(item, Jaxpr)]
    if not jaxprs:
        return value
    bodies = [convert_jaxpr(jaxpr, with_derivatives=False) for jaxpr in jaxprs]
    constants = (serialize_constant(value) for body in bodies for value in body.constants)
    return EmbeddedJaxprs(value, tuple(body.program for body in bodies), tuple(constants))


def serialize_constant(value: Any) -> bytes | Callable[..., Any]:
    """Return the bytes of a concrete array. A callback's function stands for itself."""
    if callable(value):
        return value
    if jnp.issubdtype(getattr(value, "dtype", type(value)), jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value).tobytes()


def _trace_derivative_rule(equation: Any) -> ClosedProgram:
    """Trace a custom rule now. JAX would keep its closure, and trace it when first needed.

    The program takes the equation's operands, and then the tangents of its inexact arguments or
    the cotangents of its inexact results. The first `num_consts` operands are closed-over values,
    which the rule does not cover.
    """
    primitive, num_consts = equation.primitive, equation.params["num_consts"]
    is_forward = primitive.name == "custom_jvp_call"

    def apply_rule(consts: list[Any], args: list[Any], derivatives: list[Any]) -> list[Any]:
        def evaluate(*inexact_args: Any) -> list[Any]:
            replacements = iter(inexact_args)
            merged = [next(replacements) if is_inexact(value) else value for value in args]
            results = primitive.bind(*consts, *merged, **primitive.get_bind_params(equation.params))
            return list(filter(is_inexact, results))

        primals = list(filter(is_inexact, args))
        if is_forward:
            return jax.jvp(evaluate, primals, derivatives)[1]
        return list(jax.vjp(evaluate, *primals)[1](derivatives))

    avals = [atom.aval for atom in equation.invars]
    consts, args = avals[:num_consts], avals[num_consts:]
    derivatives = args if is_forward else [variable.aval for variable in equation.outvars]
    jaxpr = jax.make_jaxpr(apply_rule)(consts, args, list(filter(is_inexact, derivatives)))
    if any(isinstance(value, Tracer) for value in jaxpr.consts):
        raise ValueError("A custom derivative rule closes over a traced value.")
    return convert_jaxpr(jaxpr, with_derivatives=False)


def is_inexact(value: Any) -> bool:
    """Return whether an array or an abstract value has a floating-point or complex dtype."""
    return jnp.issubdtype(value.dtype, np.inexact)
