"""Whether torch has kernels for a GPU, and whether the GPU is what it is said to be."""

import os
import re
from collections.abc import Sequence

from aimdo.backends.card import Card
from aimdo.backends.platforms import sysfs
from aimdo.doctor.finding import OK, PROBLEM, WARNING, Finding

_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


def kernels(card: Card, built_for: Sequence[str]) -> Finding:
    """Check that torch was built for the card. On ROCm, torch does not warn if it was not."""
    name = card.architecture
    if not built_for or any(_runs_on(each.partition(":")[0], name) for each in built_for):
        return Finding("architecture", OK, f"torch has kernels for {name}" if built_for else "torch names none")
    detail = f"torch has no kernels for {name}. It was built for {', '.join(built_for)}"
    return Finding("architecture", PROBLEM, detail, f"Install a build of torch for {name}.")


def _runs_on(target: str, architecture: str) -> bool:
    if generic := re.fullmatch(r"gfx(\d+)(?:-(\d))?-generic", target):
        return bool(re.fullmatch(rf"gfx{generic[1]}{generic[2] or '.'}.", architecture))
    built, has = (re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", each) for each in (target, architecture))
    if not (built and has):
        return target == architecture
    ours, theirs = (int(built[2]), int(built[3])), (int(has[2]), int(has[3]))
    if built[4] == "a":
        return ours == theirs
    return ours <= theirs and (built[1] == "compute" or ours[0] == theirs[0])  # PTX is compiled for later cards


def override(card: Card) -> Finding | None:
    """Check an override of the architecture, which the driver repeats, against what the kernel says."""
    variables = sorted(name for name in os.environ if re.fullmatch(rf"{_OVERRIDE}(_\d+)?", name))
    settings = ", ".join(f"{name}={os.environ[name]}" for name in variables if os.environ[name])
    if card.vendor != "AMD" or not settings:
        return None
    true, said = sysfs.true_architecture(card.pci), card.architecture
    remedy = f"Unset {_OVERRIDE}, and install a build of torch for {true or 'the card'}."
    if not true:
        detail = f"{settings} is set, and the kernel does not say what the card really is"
        return Finding("override", WARNING, detail, f"If kernels fault: {remedy}")
    if true == said:
        return Finding("override", OK, f"{settings} changes nothing for this {true}")
    posing = f"{settings} makes a {true} pose as a {said}"
    if true[:-1] == said[:-1] and true.startswith("gfx1"):
        return Finding("override", OK, f"{posing}, which is of the same generation")
    if true[:-2] == said[:-2] != "gfx10":  # gfx10 is two generations
        return Finding("override", WARNING, f"{posing}, which is a near relative", f"If kernels fault: {remedy}")
    return Finding("override", PROBLEM, f"{posing}, which is of another generation. Kernels will fault", remedy)
