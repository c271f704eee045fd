apiVersion: v2
name: lossd
description: The last layer of a language model as a service, with its teacher workers
version: 0.1.0
kubeVersion: ">=1.27.0-0"  # For gRPC probes.
