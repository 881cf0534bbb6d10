{{- if and .Values.manager.enabled (not .Values.uninstall) -}}
# The VPP manager keeps VPP running while the agent is replaced. Replacing it restarts VPP, one node at a time.
apiVersion: apps/v1
kind: DaemonSet
{{ include "tapwright.metadata" (dict "name" "tapwright-vpp" "root" $) }}
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: tapwright-vpp }
  updateStrategy:
    {{- if .Values.manager.surge }}
    # The new manager stands by until the old one is stopped, and then the NIC need not go back to Linux in between.
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
    {{- else }}
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
    {{- end }}
  # A manager that cannot start has failed by then, and the rollout stops.
  minReadySeconds: 5
  template:
    metadata:
      labels: { app.kubernetes.io/name: tapwright-vpp }
    spec:
      serviceAccountName: tapwright-vpp
      {{- include "tapwright.podSettings" (dict "nodeSelector" .Values.manager.nodeSelector "root" $) | nindent 6 }}
      containers:
        - name: vpp
          {{- include "tapwright.image" .Values.manager.image | nindent 10 }}
          args: [vpp]
          securityContext: { privileged: true }
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - { name: NODENAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
          {{- include "tapwright.resources" (dict "resources" .Values.manager.resources "hugepages" .Values.hugepages) | nindent 10 }}
          # It has no liveness probe, since killing a slow manager would kill a VPP that works.
          volumeMounts:
            - { name: config, mountPath: /etc/tapwright, readOnly: true }
            - { name: run, mountPath: /run/tapwright, mountPropagation: HostToContainer }
            - { name: dev, mountPath: /dev }
            - { name: sys, mountPath: /sys }
      volumes:
        - { name: config, configMap: { name: tapwright, optional: true } }
        - { name: run, hostPath: { path: /run/tapwright, type: DirectoryOrCreate } }
        - { name: dev, hostPath: { path: /dev } }
        - { name: sys, hostPath: { path: /sys } }
{{- end }}
