{{/* Only one tapwright can serve a cluster, so the names are fixed. */}}
{{- define "tapwright.metadata" -}}
{{- if not (hasKey .root.Values "labels") }}
{{- fail "The chart's defaults are missing. In place of --reuse-values, use --reset-then-reuse-values." }}
{{- end -}}
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace | quote }}
  {{- with merge (deepCopy (.labels | default dict)) .root.Values.labels }}
  labels:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with merge (deepCopy (.annotations | default dict)) .root.Values.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "tapwright.podMetadata" -}}
metadata:
  labels:
    {{- toYaml (merge (dict "app.kubernetes.io/name" .name) .pods.podLabels) | nindent 4 }}
  {{- with .pods.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "tapwright.image" -}}
image: {{ ternary (printf "%s:%v" .repository .tag) (printf "%s@%v" .repository .digest) (empty .digest) | quote }}
# A node may have to start this container with no network.
imagePullPolicy: IfNotPresent
{{- end }}

{{/* The hugepages go to the container that VPP runs in. */}}
{{- define "tapwright.resources" -}}
{{- $resources := deepCopy .resources }}
{{- if .hugepages }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict (print "hugepages-" .size) .hugepages)) }}
{{- end -}}
resources:
  {{- toYaml $resources | nindent 2 }}
{{- end }}

{{- define "tapwright.podSettings" -}}
priorityClassName: {{ .pods.priorityClassName | quote }}
nodeSelector:
  {{- toYaml (merge (dict "kubernetes.io/os" "linux") .pods.nodeSelector) | nindent 2 }}
tolerations:
  {{- toYaml .pods.tolerations | nindent 2 }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
hostNetwork: true
# The agent, the manager and the guard find VPP and one another under /proc.
hostPID: true
# This leaves time to give the NIC back.
terminationGracePeriodSeconds: 120
{{- end }}
