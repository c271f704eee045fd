{{- $security := .Values.security }}
{{- range $key, $teacher := .Values.teachers }}
{{- $worker := set (deepCopy $.Values.worker) "name" $key }}
{{- range $setting, $value := $teacher }}
{{- $_ := set $worker $setting $value }}
{{- end }}
{{- $self := list $ "teacher" $key }}
{{- if not $worker.image }}
{{- fail (printf "teacher %s needs worker.image: build it from the Dockerfile's target teacher" $key) }}
{{- end }}
{{- $vllm := eq (toString $worker.engine) "vllm" }}
{{- if and (not $worker.model) (or $vllm (not $worker.states)) }}
{{- fail (printf "teacher %s needs a model, unless it only serves states, with no engine" $key) }}
{{- end }}
{{- if and $worker.states (not $worker.cacheClaim) }}
{{- fail (printf "teacher %s has states, which need a cacheClaim to outlast its pods" $key) }}
{{- end }}
{{- if and $worker.vllmArgs (not $vllm) }}
{{- fail (printf "teacher %s has vllmArgs, but its engine is not vllm" $key) }}
{{- end }}
{{- if and $vllm $worker.device }}
{{- fail (printf "teacher %s has a device, but vLLM takes all its gpus" $key) }}
{{- end }}
{{- $gpus := empty $worker.model | ternary 0 (int $worker.gpus) }}
{{- if and $security.tenantsSecret (not $worker.tokenSecret) }}
{{- fail (printf "teacher %s needs worker.tokenSecret, since security.tenantsSecret is set" $key) }}
{{- end }}
{{- if and $security.clientCaSecret (not $worker.certSecret) }}
{{- fail (printf "teacher %s needs worker.certSecret, since security.clientCaSecret is set" $key) }}
{{- end }}
{{- if and (or $worker.caSecret $worker.certSecret) (not $security.tlsSecret) }}
{{- fail (printf "teacher %s has a caSecret or certSecret, but the server has no security.tlsSecret" $key) }}
{{- end }}
{{- if and $worker.tokenSecret (not (or $security.tlsSecret $security.encryptedLink)) }}
{{- fail (printf "teacher %s would send its token in the clear: set security.tlsSecret or, if something else encrypts traffic between pods, security.encryptedLink" $key) }}
{{- end }}
{{- $secrets := list
      (list $worker.tokenSecret "token" "token" "LOSSD_TOKEN_FILE")
      (list (or $worker.caSecret $security.tlsSecret) "ca.crt" "ca.crt" "LOSSD_CA_FILE")
      (list $worker.certSecret "tls.crt" "tls.crt" "LOSSD_CERT_FILE")
      (list $worker.certSecret "tls.key" "tls.key" "LOSSD_KEY_FILE")
      (list $worker.hubTokenSecret "token" "hub-token" "HF_TOKEN_PATH") }}
{{- $env := dict "HOME" "/tmp" "HF_HOME" "/cache" "OMP_NUM_THREADS" (int $worker.cpu | toString) }}
{{- if $vllm }}
{{- /* Compiled kernels and the record of a proof then last as long as the models. */}}
{{- $_ := set $env "XDG_CACHE_HOME" "/cache/xdg" }}
{{- end }}
{{- if $security.encryptedLink }}
{{- $_ := set $env "LOSSD_ENCRYPTED_LINK" "1" }}
{{- end }}
{{- $files := list }}
{{- range $secrets }}
{{- if first . }}
{{- $files = append $files (initial .) }}
{{- $_ := set $env (last .) (print "/etc/lossd/" (index . 2)) }}
{{- end }}
{{- end }}
{{- range $name, $value := $worker.env }}
{{- $_ := set $env $name $value }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lossd.metadata" $self | nindent 2 }}
spec:
  {{- if not $worker.maxReplicas }}
  replicas: {{ int $worker.replicas }}
  {{- end }}
  # A large model takes long to download and load.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      {{- include "lossd.selector" $self | nindent 6 }}
  template:
    {{- include "lossd.pod" (list $ $worker (include "lossd.selector" $self)) | nindent 4 }}
      containers:
        - name: teacher
          {{- include "lossd.container" (list $ $worker $gpus) | nindent 10 }}
          command: [lossd, teacher]
          args:
            {{- with $worker.model }}
            - {{ include "lossd.text" . }}
            {{- end }}
            - {{ print "--name=" $worker.name | include "lossd.text" }}
            - --address={{ include "lossd.host" $ }}:{{ int $.Values.server.ports.grpc }}
            - --ready-file=/tmp/ready
            {{- if $vllm }}
            - --engine=vllm
            {{- if not (regexMatch "(^| )(--(tensor|pipeline)[-_]parallel[-_]size|-tp|-pp)[ =]" (join " " $worker.vllmArgs)) }}
            - --tensor-parallel-size={{ max 1 $gpus }}
            {{- end }}
            {{- range $worker.vllmArgs }}
            - {{ include "lossd.text" . }}
            {{- end }}
            {{- else if $worker.model }}
            - {{ print "--device=" (or $worker.device (empty $gpus | ternary "cpu" (gt $gpus 1 | ternary "all" "cuda"))) | include "lossd.text" }}
            {{- end }}
            {{- with $worker.states }}
            - {{ print "--states=" . | include "lossd.text" }}
            {{- end }}
            {{- if $worker.trustRemoteCode }}
            - --trust-remote-code
            {{- end }}
            {{- with $worker.dtype }}
            - {{ print "--dtype=" . | include "lossd.text" }}
            {{- end }}
            {{- with $worker.revision }}
            - {{ print "--revision=" . | include "lossd.text" }}
            {{- end }}
            {{- with $worker.batchTokens }}
            - --batch-tokens={{ int . }}
            {{- end }}
          env:
            {{- range $name, $value := $env }}
            - {name: {{ quote $name }}, value: {{ include "lossd.text" $value }}}
            {{- end }}
          readinessProbe:
            exec:
              command: [test, -e, /tmp/ready]
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
            {{- if $vllm }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- if $files }}
            - {name: secrets, mountPath: /etc/lossd, readOnly: true}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: cache
          {{- with $worker.cacheClaim }}
          persistentVolumeClaim:
            claimName: {{ quote . }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- if $vllm }}
        # Its processes talk through this, and a container's own has only 64 MiB.
        - name: shm
          emptyDir: {medium: Memory}
        {{- end }}
        {{- with $files }}
        {{- include "lossd.secrets" . | nindent 8 }}
        {{- end }}
{{- include "lossd.disruptionBudget" $self }}
{{- if $worker.maxReplicas }}
{{- if or (lt (int $worker.replicas) 1) (lt (int $worker.maxReplicas) (int $worker.replicas)) }}
{{- fail (printf "teacher %s autoscales, so its replicas must be from 1 to its maxReplicas" $key) }}
{{- end }}
{{- if not (regexMatch "^[[:alnum:]]([[:alnum:]_.-]{0,61}[[:alnum:]])?$" $worker.name) }}
{{- fail (printf "teacher %s autoscales, so its name must be a Kubernetes label value, which %q is not" $key $worker.name) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "lossd.metadata" $self | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ (include "lossd.metadata" $self | fromYaml).name }}
  minReplicas: {{ int $worker.replicas }}
  maxReplicas: {{ int $worker.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: lossd_teacher_queued_tokens
          selector:
            matchLabels:
              job: {{ include "lossd.name" $ }}
              teacher: {{ quote $worker.name }}
        target:
          type: AverageValue
          averageValue: "{{ int $worker.queuedTokensPerWorker }}"
  behavior:
    # The queue empties between steps, and a worker takes minutes to come back.
    scaleDown:
      stabilizationWindowSeconds: 900
{{- end }}
{{- end }}
