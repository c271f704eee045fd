{{- $server := .Values.server }}
{{- $security := .Values.security }}
{{- $self := list . "server" }}
{{- $authenticates := or $security.tenantsSecret $security.clientCaSecret }}
{{- if not $server.image }}
{{- fail "set server.image: lossd publishes no image, so build one from its Dockerfile" }}
{{- end }}
{{- if not (or $authenticates $security.allowUnauthenticated) }}
{{- fail "whoever reaches the server could use it and its heads: set security.tenantsSecret or security.clientCaSecret, or else security.allowUnauthenticated" }}
{{- end }}
{{- if and $authenticates $security.allowUnauthenticated }}
{{- fail "security.allowUnauthenticated contradicts security.tenantsSecret and security.clientCaSecret: unset one side" }}
{{- end }}
{{- if and $security.clientCaSecret (not $security.tlsSecret) }}
{{- fail "security.clientCaSecret needs security.tlsSecret" }}
{{- end }}
{{- if ne (values $server.ports | toStrings | uniq | len) 3 }}
{{- fail "the three server.ports must differ" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lossd.metadata" $self | nindent 2 }}
spec:
  replicas: {{ int $server.replicas }}
  strategy:
    rollingUpdate: {{ toJson $server.rollingUpdate }}
  # Time for DNS, and then the workers, to learn of a new server before the next one goes.
  minReadySeconds: 60
  selector:
    matchLabels:
      {{- include "lossd.selector" $self | nindent 6 }}
  template:
    {{- include "lossd.pod" (list . $server (include "lossd.selector" $self)) | nindent 4 }}
      terminationGracePeriodSeconds: {{ add $server.gracePeriodSeconds 10 }}
      containers:
        - name: server
          {{- include "lossd.container" (list . $server (eq $server.device "cuda" | ternary 1 0)) | nindent 10 }}
          command: [lossd-server]
          args:
            - "--listen={{ $server.listenHost }}:{{ int $server.ports.grpc }}"
            - "--metrics_listen={{ $server.listenHost }}:{{ int $server.ports.metrics }}"
            - "--health_listen={{ $server.listenHost }}:{{ int $server.ports.health }}"
            - --device={{ $server.device }}
            - --grace_period={{ int $server.gracePeriodSeconds }}s
            {{- if $security.tlsSecret }}
            - --tls_cert=/etc/lossd/tls.crt
            - --tls_key=/etc/lossd/tls.key
            {{- end }}
            {{- if $security.clientCaSecret }}
            - --tls_client_ca=/etc/lossd/client-ca.crt
            {{- end }}
            {{- if $security.tenantsSecret }}
            - --tenants_file=/etc/lossd/tenants.yaml
            {{- end }}
            {{- if $security.allowUnauthenticated }}
            - --allow_unauthenticated
            {{- end }}
            {{- range $flag, $value := $server.flags }}
            - --{{ $flag }}={{ toJson $value | trimAll "\"" }}
            {{- end }}
          env:
            - name: OMP_NUM_THREADS
              value: "{{ int $server.cpu }}"
          ports:
            {{- range $name, $port := $server.ports }}
            - {name: {{ $name }}, containerPort: {{ int $port }}}
            {{- end }}
          # The kubelet's gRPC probes speak no TLS, so they have a port of their own.
          startupProbe:
            grpc: {port: {{ int $server.ports.health }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: {port: {{ int $server.ports.health }}}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: {{ int $server.ports.health }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
      {{- if or $authenticates $security.tlsSecret }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/lossd, readOnly: true}
      volumes:
        {{- include "lossd.secrets" (list
              (list $security.tlsSecret "tls.crt" "tls.crt")
              (list $security.tlsSecret "tls.key" "tls.key")
              (list $security.clientCaSecret "ca.crt" "client-ca.crt")
              (list $security.tenantsSecret "tenants.yaml" "tenants.yaml")) | nindent 8 }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "lossd.metadata" $self | nindent 2 }}
spec:
  # One DNS record for each ready server. A draining one must leave DNS: no new client then picks
  # it, and its own clients move once it stops answering them.
  clusterIP: None
  publishNotReadyAddresses: false
  selector:
    {{- include "lossd.selector" $self | nindent 4 }}
  ports:
    - {name: grpc, port: {{ int $server.ports.grpc }}}
    - {name: metrics, port: {{ int $server.ports.metrics }}}
{{- include "lossd.disruptionBudget" $self }}
