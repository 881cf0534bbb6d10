{{/* Only one tapwright can serve a cluster, so the names are fixed. */}}
{{- define "tapwright.metadata" -}}
metadata: { name: {{ .name }}, namespace: {{ .root.Release.Namespace | quote }} }
{{- end }}

{{- define "tapwright.image" -}}
image: {{ printf "%s:%v" .repository .tag | quote }}
# A node may have to start this container with no network.
imagePullPolicy: IfNotPresent
{{- end }}

{{/* The hugepages go to the container that VPP runs in. */}}
{{- define "tapwright.resources" -}}
{{- $resources := deepCopy .resources }}
{{- if .hugepages }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict "hugepages-2Mi" .hugepages)) }}
{{- end -}}
resources:
  {{- toYaml $resources | nindent 2 }}
{{- end }}

{{- define "tapwright.podSettings" -}}
priorityClassName: system-node-critical
nodeSelector:
  {{- toYaml (merge (dict "kubernetes.io/os" "linux") .nodeSelector) | nindent 2 }}
tolerations: [{ operator: Exists }]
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
