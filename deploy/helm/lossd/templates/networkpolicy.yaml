{{- if .Values.networkPolicy.enabled }}
{{- $ports := .Values.server.ports }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "lossd.metadata" (list . "server") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lossd.selector" (list . "server") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  # The health port needs no rule: a pod's own node can always reach it.
  ingress:
    - ports: [{port: {{ int $ports.grpc }}}]
      from:
        - podSelector:
            matchLabels:
              {{- include "lossd.selector" (list . "teacher") | nindent 14 }}
        {{- range .Values.networkPolicy.clients }}
        - {{ toJson . }}
        {{- end }}
    {{- /* A rule with no peers would admit everybody. */}}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: {{ int $ports.metrics }}}]
      from: {{ toJson . }}
    {{- end }}
{{- if .Values.teachers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "lossd.metadata" (list . "teacher") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lossd.selector" (list . "teacher") | nindent 6 }}
  policyTypes: [Ingress]
{{- end }}
{{- end }}
