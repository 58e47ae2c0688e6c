"""What a leader shows Prometheus about the islands."""

from prometheus_client import Counter, Gauge

ISLANDS = Gauge("prime_trainer_islands", "The islands that this one last met, itself included.")
SHARE = Gauge("prime_trainer_island_share", "This island's share of the tokens behind the last outer step.")
OUTER_STEPS = Counter("prime_trainer_outer_steps", "Outer steps that this island took.")
SENT_BYTES = Counter("prime_trainer_island_sent_bytes", "Bytes sent to other islands, less a newcomer's state.")
MEETING_SECONDS = Counter("prime_trainer_meeting_seconds", "Time spent waiting for other islands and exchanging.")
BROKEN_MEETINGS = Counter("prime_trainer_broken_meetings", "Meetings that failed, and were held again.")
