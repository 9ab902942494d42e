"""Further runs that tell what is behind a difference: a module, a clock, or only amplified rounding."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from globalmode.check.compare import Comparer
from globalmode.check.runs import Run, Runs, differences
from globalmode.check.spread import Spread, WidestSpread

ROUNDING_SCALES = (3, -3, 8, -8)
"""Runs often part where rounding flips the sign of a ReLU's input. One of two opposite runs does so too."""


@dataclass(frozen=True)
class Diagnosis:
    outputs: dict[str, str]
    """What differs, beyond what rounding accounts for."""
    matched: int
    culprit: str | None
    """The first module call that differs, after `matched` that do not."""
    unsteady: list[str] = field(default_factory=list)
    """The outputs among `outputs` that differ between two runs in one process."""
    sensitive: list[str] = field(default_factory=list)
    """Those that rounding alone takes past the tolerance."""
    spread: Spread | None = None


def diagnose(
    runs: Runs, one: Run, many: Run, ranks: int, comparer: Comparer, say: Callable[[str], None]
) -> Diagnosis:
    """Hooks change how modules are run, so they are kept out of the runs whose outputs are judged."""
    from globalmode.check.probe import first_difference

    probed = runs.run("probed-one", ranks=1, probe=True), runs.run("probed-ranks", ranks=ranks, probe=True)
    for run in probed:
        if run.outcome.status:
            say(f"with hooks on its modules, the script failed:\n{runs.at_home(run.outcome.message)}")

    def judge(comparer: Comparer) -> Diagnosis:
        # A fault shows in the modules at once, before amplified rounding has grown enough to hide it.
        modules = first_difference(probed[0].recording, probed[1].recording, comparer)
        return Diagnosis(differences(one.outputs, many.outputs, comparer), *modules, spread=comparer.spread)

    result = judge(comparer)
    if probed[0].outcome.status or not (result.outputs or result.culprit):
        return result
    if unsteady := [
        name for name in differences(one.outputs, probed[0].outputs, comparer) if name in result.outputs
    ]:
        return replace(result, unsteady=unsteady)
    if comparer.tolerance is not None or probed[1].outcome.status:
        return result

    say("running in one process with its sums rounded differently, to see how far that moves the results")
    spread, sensitive = Spread(), set[str]()
    lenient = replace(comparer, spread=spread)
    at_best = judge(replace(comparer, spread=WidestSpread()))
    for scale in ROUNDING_SCALES:
        run = runs.run(f"rounding-{scale}", ranks=1, probe=True, rounding=scale)
        if run.outcome.status:
            say(f"with its sums rounded differently, the script failed:\n{runs.at_home(run.outcome.message)}")
            break
        sensitive.update(differences(probed[0].outputs, run.outputs, comparer))
        with spread.measuring():
            differences(probed[0].outputs, run.outputs, lenient)
            first_difference(probed[0].recording, run.recording, lenient)
        result = judge(lenient)
        if not (result.outputs or result.culprit) or at_best.outputs or at_best.culprit:
            break
    return replace(result, sensitive=[name for name in result.outputs if name in sensitive])
