# critical: stake, pay or the run is at risk now. warning: look at it today.
# The rules assume that one Prometheus watches one pool.
groups:
  - name: prime-processes
    rules:
      - alert: ProcessDown
        expr: up{job=~"orchestrator|relay|validator|worker"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.job }} at {{ $labels.instance }} does not answer.
          description: Read its log and start it again. A worker that is down cannot appeal a case.
      - alert: DiskAlmostFull
        expr: prime_disk_bytes{space="free"} / ignoring (space) prime_disk_bytes{space="total"} < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The disk of the {{ $labels.job }} at {{ $labels.instance }} has {{ $value | humanizePercentage }} free.
          description: Free some space. An orchestrator needs less with a lower keep_versions or keep_payload_seconds.

  - name: prime-pool
    rules:
      # A trainer exits when the run is finished.
      - alert: TrainerDown
        expr: up{job="trainer"} == 0 unless on () prime_orchestrator_state{state="finished"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The trainer at {{ $labels.instance }} does not answer.
          description: Read its log and start it again. It resumes from its last checkpoint.
      - alert: RunBlocked
        expr: prime_orchestrator_stopped_by == 1 and on (instance) prime_orchestrator_state{state=~"blocked|halted"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The run cannot move: {{ $labels.code }}."
          description: "`prime-orchestrator status` says more, and what to do."
      - alert: RunStalled
        expr: prime_orchestrator_stopped_by == 1 and on (instance) prime_orchestrator_state{state="stalled"} == 1
        labels: {severity: critical}
        annotations:
          summary: "No new policy version for stall_seconds: {{ $labels.code }}."
          description: "`prime-orchestrator status` says more, and what to do."
      - alert: DatabaseUnreadable
        expr: prime_orchestrator_cause{code="database-unreadable"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The orchestrator cannot read its database.
          description: Check its server and its disk. If it is damaged, stop the orchestrator and restore a backup.
      - alert: ChainUnreadable
        expr: prime_orchestrator_cause{code="chain-unreadable"} == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The orchestrator cannot read the chain, and issues no leases.
          description: Check the RPC provider, or add another to rpc_urls.
      - alert: SettlementOverdue
        expr: prime_orchestrator_settlement_overdue_seconds > 900
        labels: {severity: critical}
        annotations:
          summary: Pay has been due for {{ $value | humanizeDuration }}.
          description: Check the orchestrator's gas and log. Workers stop when their pay is two epochs old.
      - alert: EscrowRunningOut
        expr: >-
          prime_orchestrator_escrow_swarm
          < prime_orchestrator_earned_swarm - min_over_time(prime_orchestrator_earned_swarm[1d])
          unless on (instance) prime_orchestrator_state{state=~"finished|closed"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The escrow has {{ $value | humanize }} SWARM left, less than the last day's pay.
          description: "Add to it: prime-contracts pool fund AMOUNT --wallet FILE"
      - alert: OrchestratorLowOnGas
        expr: prime_orchestrator_gas_eth < 0.001
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The orchestrator's key has {{ $value }} ETH.
          description: Send it more. Without gas it cannot settle pay, end cases or relay appeals.
      - alert: TooFewValidators
        expr: >-
          prime_orchestrator_peers{role="validator"} < ignoring (role) prime_orchestrator_quorum
          unless on (instance) prime_orchestrator_state{state=~"finished|closed"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Validators present: {{ $value }}, fewer than the quorum."
          description: No cheater can be slashed. Ask the validators to come back, or admit another.
      - alert: ValidatorsBehind
        expr: >-
          prime_orchestrator_queue
          > sum without (outcome, reason) (increase(prime_orchestrator_decisions_total[15m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} submissions wait, more than the validators decided in 15 minutes."
          description: Leases slow down to match. Add a validator.
      - alert: MuchWorkRefused
        expr: >-
          sum without (outcome, reason) (increase(prime_orchestrator_decisions_total{outcome!="accept"}[30m]))
          / (sum without (outcome, reason) (increase(prime_orchestrator_decisions_total[30m])) >= 20) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of submissions are not accepted."
          description: See the reasons on the pool's dashboard. Mismatches on many nodes mean that the calibration misses their hardware.
      - alert: BreakerTripped
        expr: prime_orchestrator_breaker_tripped == 1
        labels: {severity: critical}
        annotations:
          summary: Several owners with a clean history were called fraud, so their accusations are held.
          description: Suspect the calibration or the validators. Pause the pool, and audit their evidence.
      - alert: AccusationsHeld
        expr: prime_orchestrator_held_expiry_seconds and prime_orchestrator_held_nodes > 0
        labels: {severity: critical}
        annotations:
          summary: "Accusations are held. Time until evidence expires: {{ $value | humanizeDuration }}."
          description: List them with `prime-orchestrator accusations`, then release or dismiss them. Until then those nodes get no work.
      - alert: ValidatorsDisputing
        expr: prime_orchestrator_disputes > 0
        labels: {severity: critical}
        annotations:
          summary: Two validators keep contradicting each other, and no majority shows which is wrong.
          description: "`prime-orchestrator status` names them. Admit another validator, or ban the one that is wrong."
      - alert: WorkStranded
        expr: prime_orchestrator_stranded > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Submissions that wait for a validator that is away: {{ $value }}."
          description: Bring it back, admit another, or ban it. After a day that work is rejected.
      - alert: DutyFailing
        expr: prime_orchestrator_duty_failing == 1 or increase(prime_orchestrator_duty_failures_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The orchestrator's duty {{ $labels.duty }} keeps failing, or hangs.
          description: Search its log for "chore_failed".
      - alert: WebhooksFailing
        expr: >-
          increase(prime_orchestrator_webhooks_total{event="failed"}[30m]) > 0
          unless ignoring (event) increase(prime_orchestrator_webhooks_total{event="sent"}[30m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The orchestrator cannot deliver its notices of cases and stalls.
          description: Check webhook_urls and their receivers.
      - alert: RelayBehind
        expr: prime_shardcast_newest_version{job="relay"} < on () group_left () max(prime_orchestrator_policy_version) - 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The relay at {{ $labels.instance }} is still at version {{ $value }}.
          description: Check its upstream, its publisher and its disk.
      - alert: TrainerSkipsUpdates
        expr: increase(prime_trainer_skipped_updates_total{job="trainer"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: The trainer met a loss or a gradient that was not finite.
          description: Check its devices, or lower learning_rate.

  - name: prime-validator
    rules:
      - alert: ValidatorCutOff
        expr: >-
          increase(prime_validator_jobs_total[10m]) == 0
          unless on (instance) increase(prime_validator_verdicts_total[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The validator at {{ $labels.instance }} hears nothing from the orchestrator.
          description: Check the network, and that the key is still admitted and bonded.
      - alert: ValidatorReturnsChecks
        expr: increase(prime_validator_returned_checks_total[15m]) > 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The validator at {{ $labels.instance }} cannot finish its checks.
          description: Search its log for "returning a check". The usual causes are memory, a relay and the sandbox.
      - alert: ValidatorLowOnGas
        expr: prime_validator_gas_eth < 0.001
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The key of the validator at {{ $labels.instance }} has {{ $value }} ETH.
          description: Send it more. Without gas it cannot accuse.

  - name: prime-worker
    rules:
      - alert: WorkerAccused
        expr: prime_worker_appeal_deadline_seconds > 0
        labels: {severity: critical}
        annotations:
          summary: The node at {{ $labels.instance }} loses stake at {{ $value | humanizeTimestamp }} unless it appeals.
          description: Run prime-worker status.
      - alert: WorkerSlashed
        expr: prime_worker_state{state="slashed"} == 1
        labels: {severity: critical}
        annotations:
          summary: The node at {{ $labels.instance }} was slashed.
          description: "Take back the rest of its stake: prime-worker withdraw --wallet FILE"
      - alert: WorkerLowOnGas
        expr: prime_worker_gas_low == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A node key at {{ $labels.instance }} is low on gas.
          description: prime-worker status has its address. Without gas it cannot claim, and appeals through the operator.
      # Over five minutes, because a node that retries goes in and out of these states.
      - alert: WorkerStuck
        expr: >-
          sum without (state) (avg_over_time(prime_worker_state{state=~"waiting|unfit|wrong-clock|refusing|outdated|engine-fault|unpaid|unregistered"}[5m]))
          > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The node at {{ $labels.instance }} cannot work.
          description: The first line of prime-worker status has the cause.
      - alert: WorkerOftenRefused
        expr: >-
          sum without (outcome, reason) (increase(prime_worker_results_total{outcome!="accept"}[1h]))
          / (sum without (outcome, reason) (increase(prime_worker_results_total[1h])) >= 5) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the work of the node at {{ $labels.instance }} is unpaid."
          description: prime-worker status has the reasons. Stop a node with mismatches before they amount to fraud.
      - alert: GpuHot
        expr: prime_worker_gpu_temperature_celsius > 85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} at {{ $labels.instance }} is at {{ $value }} °C.
          description: Check its cooling, or lower its power limit.
