backends: [http://127.0.0.1:8000, http://127.0.0.1:8001]
port: 9000
policy: length
window: 3ms
max_in_flight: 64
tenants:
  voice: {window: 0}
priority_rules:
  - {below: 1000, priority: high}
