# RAY_AUTH_TOKEN=... GRAFANA_PASSWORD=... docker compose -f infra/observability/compose.yaml up
# It shares the host's network, to reach Ray's metrics there, and listens on loopback only.
# To take spans from other nodes, set OTLP_HOST to this one's private address.
x-service: &service
  network_mode: host
  restart: unless-stopped

services:
  collector:
    <<: *service
    image: otel/opentelemetry-collector-contrib:0.135.0
    environment: {OTLP_HOST: "${OTLP_HOST:-127.0.0.1}"}
    mem_limit: 1536m  # above the limit in collector.yaml, at which it begins to refuse spans
    user: root  # to write the bind mount
    volumes:
    - ./collector.yaml:/etc/otelcol-contrib/config.yaml:ro
    - ./traces:/traces

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    # Its store is in memory, and forgets the oldest traces past this count. Should their size still reach
    # `mem_limit`, it starts again empty. The collector's files keep them either way.
    command: ["--set=extensions.jaeger_storage.backends.some_storage.memory.max_traces=${JAEGER_MAX_TRACES:-10000}"]
    environment: {GOMEMLIMIT: 3GiB}
    mem_limit: 4g
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686", "127.0.0.1:14317:4317"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --web.listen-address=127.0.0.1:9090, --storage.tsdb.path=/prometheus]
    secrets: [ray_token]
    volumes:
    - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
    - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
    - /tmp/ray:/tmp/ray:ro
    - metrics:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.1.1
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set GRAFANA_PASSWORD}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
    - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/foredraft.yaml:ro
    - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/foredraft.yaml:ro
    - ./grafana/dashboard.json:/etc/grafana/dashboards/foredraft.json:ro

volumes:
  metrics:

secrets:
  ray_token: {environment: RAY_AUTH_TOKEN}
