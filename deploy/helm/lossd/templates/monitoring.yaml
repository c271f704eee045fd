{{- $monitoring := .Values.monitoring }}
{{- $name := include "lossd.name" . }}
{{- $metadata := merge (include "lossd.metadata" (list . "server") | fromYaml) (pick $monitoring "labels") }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels:
      {{- include "lossd.selector" (list . "server") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitoring.interval }}
{{- end }}
{{- if $monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec:
  {{- /* The operator names a job after its Service. */}}
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"lossd\"" (printf "job=%q, namespace=%q" $name .Release.Namespace) | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "lossd.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  lossd.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
