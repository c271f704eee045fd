# Two servers under TLS and tokens, with one teacher. docs/operations.md makes the Secrets.
server:
  image: registry.example/lossd:0.1.0
  replicas: 2

security:
  tlsSecret: lossd-tls
  tenantsSecret: lossd-tenants

worker:
  image: registry.example/lossd-teacher:0.1.0
  tokenSecret: lossd-token

teachers:
  qwen3-8b:
    model: Qwen/Qwen3-8B
