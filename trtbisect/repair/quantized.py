"""The contest for a quantized model: its loss is cured first, and then it has to beat plain half precision."""

from __future__ import annotations

from collections.abc import Callable

from trtbisect.accuracy.judge import Judge
from trtbisect.accuracy.quantization.plan import Int8Plan
from trtbisect.repair.contest import Contender, Contest
from trtbisect.repair.fault import Evidence
from trtbisect.repair.loop import Repair
from trtbisect.trials.candidate import Candidate

_ROOM_FOR_ROUNDING = 4 / 3


def run_quantized(
    contest: Contest, repair: Repair, plan: Int8Plan, users: Judge, hand_over: Callable[[Contender], None]
) -> Contender | None:
    """As `Contest.run`. `users` is the judge of the user's own model."""
    form, start, given = plan.form, repair.position, [sample.inputs for sample in users.own]

    def judge_of(case: Candidate) -> Judge:
        """All later steps, and the engine, are compared with this model."""
        return Judge(users.runtime, case, given, users.limits, form)

    with repair.staging.isolation.trials.meter.during("quantization"):
        is_too_lossy = form.is_too_lossy
    if is_too_lossy and repair.course.approximate:
        form.accepted = _ROOM_FOR_ROUNDING * form.before.value
    is_changed = is_too_lossy and not repair.course.approximate and repair.requantize(start, plan, Evidence.LOSS)
    last = contest.run(judge_of(repair.case if is_changed else users.original))
    if not (is_changed and last and last.milliseconds is not None):
        return last
    if last.is_right:
        hand_over(last)
    if repair.requantize(start, plan, Evidence.SLOW_QUANTIZATION):
        contest.run(judge_of(repair.case))
    return contest.best or last
