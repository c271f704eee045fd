# A short training job against the release of ../helm/example-values.yaml, in its namespace.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
configMapGenerator:
  - name: distill
    files: [train.py]
images:
  # The worker's image has all that train.py needs. Put yours here.
  - name: lossd-teacher
    newName: registry.example/lossd-teacher
    newTag: 0.1.0
