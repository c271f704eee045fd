{{/* The name of the Service and of the servers' objects. */}}
{{- define "lossd.name" -}}
{{- $name := contains "lossd" .Release.Name | ternary .Release.Name (print .Release.Name "-lossd") -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" $name) -}}
{{- fail (printf "the release's name %q goes into a Service's, so it must start with a letter and hold no dot" .Release.Name) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* What clients dial, and so what the server's certificate must name. */}}
{{- define "lossd.host" -}}
{{ include "lossd.name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{/* Takes (list $ COMPONENT), or (list $ "teacher" KEY) for one teacher's workers. */}}
{{- define "lossd.selector" -}}
app.kubernetes.io/name: lossd
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- range slice . 2 }}
lossd-teacher: {{ quote . }}
{{- end }}
{{- end -}}

{{/* An object's name, namespace and labels. Takes what lossd.selector takes. */}}
{{- define "lossd.metadata" -}}
{{- $root := first . -}}
name: {{ include "lossd.name" $root }}{{ if ne (index . 1) "server" }}-{{ rest . | join "-" }}{{ end }}
namespace: {{ quote $root.Release.Namespace }}
labels:
  {{- include "lossd.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end -}}

{{/* An argument or a variable's value. Kubernetes would expand $(NAME) in it, and reads $$ as $. */}}
{{- define "lossd.text" -}}
{{ replace "$" "$$" . | toJson }}
{{- end -}}

{{/* Takes (list $ SETTINGS SELECTOR), and ends inside the pod's spec. */}}
{{- define "lossd.pod" -}}
{{- $values := (first .).Values -}}
{{- $settings := index . 1 -}}
metadata:
  labels: {{ merge (fromYaml (last .)) $settings.podLabels | toJson }}
  annotations: {{ toJson $settings.podAnnotations }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile:
      type: RuntimeDefault
  {{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
  {{- with get $settings $key }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- with $values.imagePullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
{{- end -}}

{{/* Takes (list $ SETTINGS GPUS). */}}
{{- define "lossd.container" -}}
{{- $settings := index . 1 -}}
image: {{ quote $settings.image }}
imagePullPolicy: {{ (first .).Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
resources:
  requests:
    cpu: {{ int $settings.cpu }}
    memory: {{ $settings.memory }}
  limits:
    memory: {{ $settings.memory }}
    {{- with int (last .) }}
    nvidia.com/gpu: {{ . }}
    {{- end }}
{{- end -}}

{{/*
The volume "secrets", from a list of (list SECRET KEY FILE). Those with no SECRET are left out. It is
mounted whole, since the kubelet never updates a subPath or a variable.
*/}}
{{- define "lossd.secrets" -}}
- name: secrets
  projected:
    defaultMode: 288 {{- /* 0440 */}}
    sources:
      {{- range . }}
      {{- if first . }}
      - secret:
          name: {{ first . | quote }}
          items: [{key: {{ index . 1 }}, path: {{ last . }}}]
      {{- end }}
      {{- end }}
{{- end -}}

{{/* Takes what lossd.selector takes. */}}
{{- define "lossd.disruptionBudget" -}}
{{- $budget := (first .).Values.disruptionBudget -}}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "lossd.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ int $budget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "lossd.selector" . | nindent 6 }}
{{- end }}
{{- end -}}
