- targets: [127.0.0.1:9701]
  labels: {job: orchestrator}
- targets: [127.0.0.1:9702]
  labels: {job: trainer}
- targets: [127.0.0.1:9703]
  labels: {job: relay}
- targets: [127.0.0.1:9706]
  labels: {job: examiner}
