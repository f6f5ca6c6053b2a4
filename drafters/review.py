"""Whether a configuration's checkpoints fit each other, found out before any weights load."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints import UnreadError
from foredraft.drafters.methods import made_for, method_of
from foredraft.drafters.methods.checks import COLOCATE, heads_over_ranks, target_tensors
from foredraft.drafters.methods.draft_model import DRAFT_MODEL
from foredraft.drafters.methods.method import Advice, Check
from foredraft.drafters.pair import Pair


@dataclass
class Review:
    passed: list[str] = field(default_factory=list)  # names of checks
    skipped: dict[str, str] = field(default_factory=dict)  # to the reason
    problems: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    def run(self, pair: Pair, *checks: Check) -> "Review":
        for check in checks:
            name, found = check.__name__.replace("_", " "), list[str]()
            try:
                found.extend(check(pair))
                self.passed += [name] * (not found)
            except DeployError as error:
                found.append(str(error))
            except UnreadError as reason:
                self.skipped[name] = str(reason)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                self.skipped[name] = f"a config.json has an unfamiliar shape ({error!r})"
            for finding in found:
                findings = self.advice if isinstance(finding, Advice) else self.problems
                findings += [finding] * (finding not in findings)
        return self

    def require(self) -> None:
        if self.problems:
            raise DeployError("\n".join(self.problems))


def method_and_placement(pair: Pair) -> Iterator[str]:
    """Needs no download."""
    method = method_of(pair)
    if method.checkpoint == "needed" and not pair.separate:
        yield f"speculation: method {method.name} needs `model`, the drafter's hub name or folder"
    if method.checkpoint == "refused" and pair.separate:
        yield f"speculation: method {method.name} takes no `model`; remove it, or use draft_model"
    if pair.is_remote and method.why_colocated:
        yield f"placement: {method.name} cannot be disaggregated, since {method.why_colocated}; {COLOCATE}"


def checkpoints_exist(pair: Pair) -> Iterator[str]:
    unread = None
    for checkpoint in filter(None, (pair.target, pair.separate)):
        try:
            _ = checkpoint.config
        except DeployError as error:
            yield str(error)
        except UnreadError as reason:
            unread = reason
    if unread:
        raise unread


def kind_of_drafter(pair: Pair) -> Iterator[str]:
    method = method_of(pair)
    if method.checkpoint == "needed" and (found := made_for(pair.drafter)) is not method:
        kind = "an ordinary language model" if found is DRAFT_MODEL else f"a drafter for {found.name}"
        yield (
            f"speculation.method: {method.name} cannot run {pair.drafter.name}, which is {kind}; "
            f"set `method: {found.name}`"
        )


def review(pair: Pair) -> Review:
    """Each stage runs only if those before it found nothing, since it would repeat their findings."""
    result = Review()
    stages = [(method_and_placement, checkpoints_exist), (kind_of_drafter,)]
    for stage in (*stages, (heads_over_ranks, target_tensors, *method_of(pair).checks)):
        if result.run(pair, *stage).problems:
            break
    return result
