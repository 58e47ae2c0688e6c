"""Plays two runs of a mixture of experts that calls a tool. The first ends, and the second stops in mid-episode."""

import shutil

from prime_common.protocol import messages
from prime_orchestrator.daemon import read_run
from prime_orchestrator.runs import hand_over, is_wound_up
from tests.formats.miniature import key, read_job
from tests.formats.playing import Players


class EpisodePlayers(Players):
    def play(self):
        """Ends with the batch of step 2 made, and a group whose first turn is answered and whose second is unsent."""
        with self.serving("first.toml"):
            self.train()
            self._wind_up()
        shutil.rmtree(self.state.path / f"weights-{self.job.rules.hash()[2:18]}")
        with self.serving():
            self.train()
            while not (turn := self.work("node")).assignment.sampling.prefixes:
                self.send(turn)
            self.reports.beat()

    def call_until(self, request, stop):
        reply = self.ask(request)
        return None if request == messages.RequestBatch(step=2, offset=0) else reply

    def _wind_up(self):
        context = self.pool.context
        self.pool.conduct()
        self.check()
        self.settle()
        self.pool.duties.record_outcome()
        assert is_wound_up(context)
        job = read_job(self.job.run.dir.parent)
        self.chain.open_run(key("operator"), 1, job.rules.hash())
        following = read_run(self.chain, key("operator"), job.run, context.run.settings)
        with context.database.transaction() as db:
            hand_over(db, context.run, following)
