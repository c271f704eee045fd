# Gives the ranks their names: distill-0.distill, and so on.
apiVersion: v1
kind: Service
metadata:
  name: distill
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: distill
---
# PyTorch's ranks do not authenticate each other, so nothing else may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distill
spec:
  podSelector:
    matchLabels:
      batch.kubernetes.io/job-name: distill
  ingress:
    - from:
        - podSelector:
            matchLabels:
              batch.kubernetes.io/job-name: distill
---
apiVersion: batch/v1
kind: Job
metadata:
  name: distill
spec:
  completionMode: Indexed
  completions: 2  # Also parallelism and WORLD_SIZE.
  parallelism: 2
  backoffLimit: 0  # One rank cannot rejoin the others.
  template:
    metadata:
      labels:
        lossd-client: "true"  # For the chart's network policy.
    spec:
      restartPolicy: Never
      subdomain: distill
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: trainer
          image: lossd-teacher
          command: [python, /job/train.py]
          args: [--student=Qwen/Qwen3-0.6B, --teacher=qwen3-8b, --device=cuda]
          env:
            # Rank r takes server r, modulo their count.
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: WORLD_SIZE, value: "2"}
            - {name: MASTER_ADDR, value: distill-0.distill}
            - {name: MASTER_PORT, value: "29500"}
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - {name: LOSSD_ADDRESS, value: "lossd.$(NAMESPACE).svc:50551"}
            - {name: LOSSD_TOKEN_FILE, value: /etc/lossd/token}
            - {name: LOSSD_CA_FILE, value: /etc/lossd/ca.crt}
          resources:
            requests: {cpu: 4, memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: job, mountPath: /job, readOnly: true}
            - {name: secrets, mountPath: /etc/lossd, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: job
          configMap: {name: distill}
        - name: secrets
          projected:
            defaultMode: 288  # 0440
            sources:
              - secret: {name: lossd-token, items: [{key: token, path: token}]}
              - secret: {name: lossd-tls, items: [{key: ca.crt, path: ca.crt}]}
        - {name: tmp, emptyDir: {}}
        - {name: cache, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
