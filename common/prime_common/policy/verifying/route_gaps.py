"""How far a mixture's routes are from those that the exact replay would choose, for a worker and for the control."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prime_common.policy.mixture.routing import RouteLog, Routing, read_routes, shortfalls
from prime_common.policy.mixture.shape import Mixture
from prime_common.protocol.limits import RouteGaps
from prime_common.protocol.reasons import ReplayFault

_RIVALS = 8
_CHUNK_POSITIONS = 256


class RouterScores(NamedTuple):
    """The exact replay's, for one group or turn. A position that several completions share belongs to the first."""

    mixture: Mixture
    values: Tensor  # [nodes, layers, count], for the whole prefill
    nodes: list[Tensor]  # for each completion: those of its last positions, which are its own

    @classmethod
    def of(cls, mixture: Mixture, log: RouteLog, places: Sequence[int]) -> "RouterScores":
        unclaimed, nodes = torch.ones(len(log.values), dtype=torch.bool), []
        for path in (log.paths[place].cpu() for place in places):
            nodes.append(path[unclaimed[path]])
            unclaimed[path] = False
        return cls(mixture, log.values, nodes)

    @property
    def positions(self) -> int:
        return sum(map(len, self.nodes))

    def beside(self, tables: Iterator[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Takes a row for each position of each completion. Gives its own positions' scores and rows, in chunks."""
        for nodes, table in zip(self.nodes, tables, strict=True):
            own = table[len(table) - len(nodes) :]
            for start in range(0, len(nodes), _CHUNK_POSITIONS):
                yield self.values[nodes[start : start + _CHUNK_POSITIONS]], own[start : start + _CHUNK_POSITIONS]

    def gaps(self, scores: Tensor, experts: Tensor) -> Tensor:
        """[positions, layers]: how far the worst of these experts lies below a score that would be chosen."""
        return shortfalls(self.mixture, scores, experts).amax(-1).double()


def measure_route_gaps(exact: RouterScores, routes: Sequence[bytes]) -> RouteGaps:
    tables = (torch.tensor(read_routes(exact.mixture, each)) for each in routes)
    gaps = torch.cat([exact.gaps(*chunk) for chunk in exact.beside(tables)])
    if not gaps.isfinite().all():
        raise ReplayFault("A router gave NaN or infinity. Check this machine's device and its copy of the weights.")
    return RouteGaps(positions=len(gaps), gap_max=gaps.max().item(), gap_sum=gaps.sum().item())


def note_choices(routing: Routing) -> Tensor:
    """What the control keeps of a block: the experts that it would choose, then its best few, then their scores."""
    scores = routing.scores
    best = scores.topk(min(_RIVALS, scores.shape[-1]))
    return torch.cat([routing.choose(scores), best.indices, best.values], dim=-1)


def compare_choices(exact: RouterScores, notes: Iterator[Tensor]) -> dict[str, float]:
    """The control's figures in `Rounding`, from each completion's `note_choices`."""
    gaps, errors, chosen = [], [], exact.mixture.chosen
    for scores, noted in exact.beside(notes):
        rivals, values = noted[..., chosen:].chunk(2, dim=-1)
        gaps.append(exact.gaps(scores, noted[..., :chosen]).sum())
        errors.append((values - scores.gather(-1, rivals.long())).std(-1, correction=0).max())
    return {
        "route_error_max": torch.stack(errors).max().item(),
        "route_gap_mean": torch.stack(gaps).sum().item() / exact.positions,
    }
