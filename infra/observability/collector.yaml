receivers:
  otlp:
    protocols:
      grpc: {endpoint: "${env:OTLP_HOST}:4317"}
      http: {endpoint: "${env:OTLP_HOST}:4318"}

processors:
  memory_limiter: {check_interval: 1s, limit_mib: 1024}
  batch: {send_batch_size: 1024, send_batch_max_size: 1024}  # Jaeger takes 4 MiB in a message

exporters:
  otlp/jaeger: {endpoint: "127.0.0.1:14317", tls: {insecure: true}}
  file:  # for `foredraft trace infra/observability/traces`
    path: /traces/spans.jsonl
    rotation: {max_megabytes: 128, max_backups: 7}

service:
  pipelines:
    traces: {receivers: [otlp], processors: [memory_limiter, batch], exporters: [otlp/jaeger, file]}
