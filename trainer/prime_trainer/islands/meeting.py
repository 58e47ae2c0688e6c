"""A leader's side of an outer step: meet the other islands, sum the changes, step, and compare the weights."""

import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import structlog
import torch
from blake3 import blake3

from prime_common.errors import FatalError
from prime_common.text import printable
from prime_trainer.islands import metrics as shown
from prime_trainer.islands.exchange import sum_bucket
from prime_trainer.islands.group import GroupBroke, IslandGroup
from prime_trainer.islands.outer import FlatWeights, OuterState
from prime_trainer.islands.reports import IslandReport, counted_tokens, estimate_speeds, merge_metrics
from prime_trainer.islands.settings import IslandSettings

log = structlog.get_logger()

_NEWCOMERS_TRIES = 5


@dataclass(frozen=True)
class Agreement:
    step: int
    cursor: str | None
    speeds: tuple[float, ...]  # of the islands that share the next batches
    place: int  # this island's, among them
    counted_share: float = 0  # this island's, of the tokens behind the outer step
    metrics: dict[str, float] = field(default_factory=dict)


class Envoy:
    """An outer step is taken once its sum has arrived whole, and is given out once the hashes have been compared.

    So if any island goes on from a step, all that were with it have taken that step, even if they heard no more.
    """

    def __init__(
        self,
        settings: IslandSettings,
        shapes: Mapping[str, torch.Size],
        report: IslandReport,
        device: torch.device,
        stop: threading.Event,
    ) -> None:
        self.outer = OuterState(shapes, settings)
        self.change = FlatWeights(shapes)  # the agreed weights less this island's own
        self._residual = FlatWeights(shapes)
        self._settings, self._report, self._device = settings, report, device
        self._counted_share, self._merged = 0.0, dict[str, float]()
        self._names: list[str] = []
        self.group = IslandGroup(settings, self._give_state, self._take_state, stop)

    def arrive(self, step: int, cursor: str | None) -> Agreement:
        """For an island whose `outer` state has come from its own disk."""
        self.outer.step, self.outer.cursor = step, cursor
        self._drop_work(seasoned=False)
        return self._meet()

    def contribute(self, step: int, cursor: str | None, metrics: Mapping[str, float]) -> Agreement:
        """`change` holds what the island has learned up to that step."""
        tokens, speed = metrics["tokens"], self._report.speed
        if tokens:
            measured = tokens / metrics["learn_seconds"]
            speed = (measured + (speed or measured)) / 2
        shared = {name: value for name, value in metrics.items() if not name.endswith("_seconds")}
        self._amend(step=step, cursor=cursor, tokens=tokens, speed=speed, metrics=shared)
        return self._meet()

    def _meet(self) -> Agreement:
        self._counted_share, self._merged = 0, {}
        broken = 0
        while True:
            try:
                # At one step, an island that has just started takes the state of those that never stopped.
                with self.group.session(2 * self.outer.step + self._report.seasoned):
                    if agreement := self._agree():
                        return agreement
            except GroupBroke as broke:
                shown.BROKEN_MEETINGS.inc()
                log.warning("the islands must meet again", cause=str(broke))
                self._residual.values.fill(0)  # it may hold the errors of a sum that nobody got
                if (broken := broken + 1) >= _NEWCOMERS_TRIES and not self._report.deal:
                    raise FatalError(
                        "This island reaches the lighthouse, but cannot meet the others, which wait for as long as it "
                        "tries. Check that it has a route to each of them, and that no firewall is between."
                    ) from None

    def _agree(self) -> Agreement | None:
        """None if they must meet again first."""
        group, outer = self.group, self.outer
        notes = group.gather_notes(self._report.model_dump_json().encode())
        reports = [IslandReport.model_validate_json(note) for note in notes]
        self._check_terms(reports)
        self._amend(company=group.count)
        if group.count < max(report.company for report in reports):
            time.sleep(3 * group.heartbeat_seconds)  # a lighthouse that has just started has not heard from all
            return None
        if not self._are_of_one_line(reports):
            return None
        if (names := [printable(report.name) for report in reports]) != self._names:
            self._names = names
            log.info("islands", names=names, step=outer.step)
        if (furthest := max(reports, key=lambda report: report.step)).step > outer.step:
            self._take_outer_step(reports)
            outer.step, outer.cursor = furthest.step, furthest.cursor
            self._drop_work(seasoned=True)
        if len(set(hashes := group.gather_notes(self._report.weights.encode()))) > 1:
            found = ", ".join(f"{name} has {each[:12].decode()}" for name, each in zip(names, hashes, strict=True))
            raise FatalError(
                f"The islands' weights differ at step {outer.step}, so nothing of it is saved or published: {found}. "
                "Check each host's memory and its release of prime-swarm, and start the islands again."
            )
        if self._merged:
            log.info("outer step", step=outer.step, islands=group.count, weights=self._report.weights[:16])
        self._amend(deal=blake3(b"".join(notes)).hexdigest(8))
        speeds = estimate_speeds(reports)
        return Agreement(outer.step, outer.cursor, speeds, group.place, self._counted_share, self._merged)

    def _are_of_one_line(self, reports: list[IslandReport]) -> bool:
        """Islands that were cut off in turn may each have reached this step alone. The fewer then yield."""
        (usual, count), *_ = Counter(report.weights for report in reports).most_common()
        if count < len(reports):
            log.warning("islands have reached one step apart, and will go on from one's weights", step=self.outer.step)
            self._amend(seasoned=self._report.weights == usual)
        return count == len(reports)

    def _take_outer_step(self, reports: list[IslandReport]) -> None:
        tokens = counted_tokens(reports)
        if not any(tokens):
            return
        share = tokens[self.group.place] / sum(tokens)
        weight, buckets = self._settings.weight(share), zip(self.change.buckets, self._residual.buckets, strict=True)
        self.outer.take_step([sum_bucket(self.group, own, weight, residual, self._device) for own, residual in buckets])
        self._counted_share, self._merged = share, merge_metrics(reports, tokens)
        shown.OUTER_STEPS.inc()

    def _check_terms(self, reports: list[IslandReport]) -> None:
        """A newcomer's mistake must not stop a run."""
        if not (others := [report for report in reports if report.terms != self._report.terms]):
            return
        names = ", ".join(printable(report.name) for report in others)
        if self._report.deal and not any(report.deal for report in others):
            raise GroupBroke(f"{names} came with another run, and is turned away")
        raise FatalError(
            f"This island and {names} are not of one run. Give all the same model, data, seed, [islands] inner_steps "
            "and outer settings, and give each run its own lighthouse."
        )

    def _give_state(self) -> dict[str, Any]:
        return {"terms": self._report.terms, "seasoned": self._report.seasoned, **self.outer.dump()}

    def _take_state(self, state: dict[str, Any]) -> None:
        if state["terms"] == self._report.terms:
            log.info("took the state of a peer", from_step=self.outer.step, to_step=state["step"])
            self.outer.load(state)
            self._drop_work(state["seasoned"])

    def _drop_work(self, seasoned: bool) -> None:
        """For a new outer state."""
        outer = self.outer
        self._amend(step=outer.step, cursor=outer.cursor, weights=outer.hash(), tokens=0, metrics={}, seasoned=seasoned)

    def _amend(self, **fields: object) -> None:
        self._report = self._report.model_copy(update=fields)
