apiVersion: 1
datasources:
- {name: Prometheus, uid: prometheus, type: prometheus, access: proxy, url: "http://127.0.0.1:9090", isDefault: true}
- {name: Jaeger, uid: jaeger, type: jaeger, access: proxy, url: "http://127.0.0.1:16686"}
