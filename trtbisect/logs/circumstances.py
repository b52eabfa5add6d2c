"""What is known of a failed run besides its error, and advice that holds only in some runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Circumstances:
    flags: Sequence[str] | None = None
    """Those that were given, in trtexec's spelling. None if they are not known."""
    is_fp32: bool = False
    """It is certain that no node computes in less."""
    is_ours: bool = False
    """trtbisect ran the build, and has asked for all the detail that there is."""
    points_to_fix: bool = True
    """False if `trtbisect fix` is what has run, or is known not to help."""
    has_workaround: bool = False
    """The full model was seen to build with one."""

    def has(self, *flags: str) -> bool:
        """Each is a name, or a name with a part of its value: --tacticSources=-CUDNN."""
        given = [word.partition("=") for word in self.flags or ()]
        wanted = [flag.partition("=") for flag in flags]
        return any(name == its and part.lower() in value.lower() for name, _, part in wanted for its, _, value in given)


UNKNOWN = Circumstances()


@dataclass(frozen=True)
class When:
    holds: Callable[[Circumstances], bool]
    sentence: str


Advice = str | tuple[str | When, ...]


def without(flags: str, sentence: str) -> When:
    """For a run that has none of these flags."""
    return When(lambda run: not run.has(*flags.split()), sentence)


def given(flags: str, sentence: str) -> When:
    """For a run that is known to have one of these flags."""
    return When(lambda run: run.has(*flags.split()), sentence)


def perhaps_given(flag: str, sentence: str) -> When:
    return When(lambda run: run.flags is None or run.has(flag), sentence)


def below_fp32(sentence: str) -> When:
    return When(lambda run: not run.is_fp32, sentence)


def guesses(*parts: str | When) -> tuple[When, ...]:
    """Ways around a failure that may work. A workaround that is known to work takes their place."""
    use_it = When(lambda run: run.has_workaround, "Build with the workaround.")
    return use_it, *map(_without_a_workaround, parts)


def _without_a_workaround(part: str | When) -> When:
    guess = When(lambda _: True, part) if isinstance(part, str) else part
    return When(lambda run: not run.has_workaround and guess.holds(run), guess.sentence)


def spelled(advice: Advice, run: Circumstances, separator: str = " ") -> str:
    parts = (advice,) if isinstance(advice, str) else advice
    return separator.join(
        it if isinstance(it, str) else it.sentence for it in parts if isinstance(it, str) or it.holds(run)
    )
