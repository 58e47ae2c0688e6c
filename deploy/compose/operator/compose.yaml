# A pool's server. docs/hosting.md says what goes in pool/, secrets/ and .env.
name: prime-operator

services:
  # It has no network, so it needs no password: only the orchestrator shares its socket.
  postgres:
    extends: {file: ../services.yaml, service: hardened}
    image: postgres:17-bookworm
    user: postgres
    network_mode: none
    environment:
      POSTGRES_USER: prime
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes:
      - postgres:/var/lib/postgresql/data
      - postgres-socket:/var/run/postgresql
    stop_grace_period: 1m
    healthcheck:
      # Over its own loopback, where the server that sets up a new database does not listen.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=prime]
      interval: 5s
      start_period: 1m

  orchestrator:
    extends: {file: ../services.yaml, service: server}
    command: prime-orchestrator start --config /pool/${CONFIG:-run.toml} --wallet /run/secrets/orchestrator-wallet
    env_file: [{path: secrets/settings.env, required: false}]
    environment:
      PRIME_PASSWORD_FILE: /run/secrets/orchestrator-password
      PRIME_METRICS_PORT: 9701
      PRIME_ORCHESTRATOR_DATABASE_URL: postgresql+psycopg://prime@/prime?host=/var/run/postgresql
    secrets: [orchestrator-wallet, orchestrator-password]
    volumes:
      - ./pool:/pool
      - orchestrator:/data
      - postgres-socket:/var/run/postgresql
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, curl, --fail, --silent, --insecure, "${API_URL:-http://127.0.0.1:8000}/readyz"]

  trainer:
    extends: {file: ../services.yaml, service: full}
    command: prime-trainer start --config /pool/${CONFIG:-run.toml} --wallet /run/secrets/trainer-wallet
    restart: on-failure # it exits with 0 after the last step
    env_file: [{path: secrets/settings.env, required: false}]
    environment:
      PRIME_PASSWORD_FILE: /run/secrets/trainer-password
      PRIME_METRICS_PORT: 9702
    secrets: [trainer-wallet, trainer-password]
    volumes:
      - ./pool:/pool
      - trainer:/data
    stop_grace_period: 30m # it ends its step and writes a checkpoint

  # For a run with [trainer] eval_apart.
  examiner:
    extends: {file: ../services.yaml, service: full}
    profiles: [examiner]
    command: prime-trainer examine --config /pool/${CONFIG:-run.toml} --wallet /run/secrets/trainer-wallet
    restart: on-failure # it exits with 0 once it has reported the last result
    env_file: [{path: secrets/settings.env, required: false}]
    environment:
      PRIME_PASSWORD_FILE: /run/secrets/trainer-password
      PRIME_METRICS_PORT: 9706
    secrets: [trainer-wallet, trainer-password]
    volumes:
      - ./pool:/pool
      - examiner:/data

  relay:
    extends: {file: ../services.yaml, service: server}
    command: prime-shardcast relay --store /data/store
    environment:
      PRIME_PUBLISHER: ${PUBLISHER:-} # only for a pool with no steward
      PRIME_UPSTREAM: ${ORIGIN_URL:-http://127.0.0.1:8001}
      PRIME_HOST: ${RELAY_HOST:-0.0.0.0}
      PRIME_PORT: ${RELAY_PORT:-8002}
      PRIME_METRICS_PORT: 9703
    volumes:
      - relay:/data

  prometheus:
    extends: {file: ../services.yaml, service: prometheus}
    volumes:
      - ../../prometheus/targets/operator.yml:/etc/prometheus/targets/operator.yml:ro

  grafana:
    extends: {file: ../services.yaml, service: grafana}

secrets:
  orchestrator-wallet: {file: secrets/orchestrator.json}
  orchestrator-password: {file: secrets/orchestrator.password}
  trainer-wallet: {file: secrets/trainer.json}
  trainer-password: {file: secrets/trainer.password}
  grafana-password: {file: secrets/grafana.password}

volumes:
  postgres:
  postgres-socket:
  orchestrator:
  trainer:
  examiner:
  relay:
  prometheus:
  grafana:
