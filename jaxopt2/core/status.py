"""How a solve ended."""

import enum


class Status(enum.IntEnum):
    """`Result.status` holds one of these numbers. Only `CONVERGED` is success."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NON_FINITE = 3
    UNBOUNDED = 4
    STOPPED = 5
    INNER_UNBOUNDED = 6
    BAD_BRACKET = 7
    NOT_A_MINIMUM = 8
    RUNNING = -1

    @property
    def message(self) -> str:
        return MESSAGES[self]


MESSAGES = {
    Status.CONVERGED: "Converged.",
    Status.MAX_STEPS: "The budget ran out. Raise max_steps or max_evaluations, go on from here, or try another method.",
    Status.STALLED: (
        "No step makes progress, yet the point does not pass as a minimum. The function may have a kink, noise "
        "or a wrong custom gradient here, or tol may be finer than the dtype allows: try float64 or tol=None."
    ),
    Status.NON_FINITE: (
        "The value or gradient is NaN or infinite. Check the start and the data, give bounds that keep x in "
        "the function's domain, or lower the learning rate."
    ),
    Status.UNBOUNDED: (
        "The function keeps improving as x runs off, so it seems to have no optimum. Check its sign, and in a "
        "regression look for a level with only one outcome, or add bounds or a penalty."
    ),
    Status.STOPPED: "The callback stopped the solve.",
    Status.INNER_UNBOUNDED: "The proximal step has no minimum, as the function is too concave. Lower the rate.",
    Status.BAD_BRACKET: "The derivative does not go from negative to positive across the interval. Move its ends.",
    Status.NOT_A_MINIMUM: "The point is stationary, but a maximum or an inflection. Start elsewhere, or bisect.",
    Status.RUNNING: "Still running.",
}
