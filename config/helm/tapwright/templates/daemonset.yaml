apiVersion: apps/v1
kind: DaemonSet
{{ include "tapwright.metadata" (dict "name" "tapwright" "root" $) }}
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: tapwright }
  updateStrategy:
    {{- if and .Values.agent.updateStrategy (not .Values.uninstall) }}
    {{- toYaml .Values.agent.updateStrategy | nindent 4 }}
    {{- else }}
    rollingUpdate: { maxUnavailable: {{ ternary "100%" "1" .Values.uninstall }} }
    {{- end }}
  template:
    {{- include "tapwright.podMetadata" (dict "name" "tapwright" "pods" .Values.agent) | nindent 4 }}
    spec:
      serviceAccountName: tapwright
      {{- include "tapwright.podSettings" (dict "pods" .Values.agent "root" $) | nindent 6 }}
      containers:
        - name: tapwright
          {{- include "tapwright.image" .Values.image | nindent 10 }}
          securityContext: { privileged: true }
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - { name: NODENAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: CNI_BIN_DIR, value: {{ .Values.cni.binDir | quote }} }
            - { name: CNI_CONF_DIR, value: {{ .Values.cni.confDir | quote }} }
          {{- $hugepages := ternary "" .Values.hugepages .Values.manager.enabled }}
          {{- include "tapwright.resources" (dict "resources" .Values.agent.resources "hugepages" $hugepages "size" .Values.hugepageSize) | nindent 10 }}
          {{- if .Values.uninstall }}
          # It answers the same probes, and is ready once the node is clean.
          args: [uninstall, "{{ int .Values.metrics.port }}"]
          {{- end }}
          ports: [{ name: http, containerPort: {{ int .Values.metrics.port }} }]
          # Otherwise an agent on a starved node would be killed again and again before it has loaded.
          startupProbe:
            httpGet: { host: 127.0.0.1, port: http, path: /liveness }
            periodSeconds: 1
            failureThreshold: 600
            timeoutSeconds: 10
          readinessProbe:
            httpGet: { host: 127.0.0.1, port: http, path: /readiness }
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { host: 127.0.0.1, port: http, path: /liveness }
            initialDelaySeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
            # A frozen agent would hold up its successor for the pod's whole grace period.
            terminationGracePeriodSeconds: 15
          volumeMounts:
            - { name: config, mountPath: /etc/tapwright, readOnly: true }
            - { name: run, mountPath: /run/tapwright, mountPropagation: Bidirectional }
            - { name: netns, mountPath: /run/netns, mountPropagation: HostToContainer }
            - { name: log, mountPath: /var/log/tapwright }
            - { name: cni-bin, mountPath: {{ print "/host" .Values.cni.binDir | quote }} }
            - { name: cni-conf, mountPath: {{ print "/host" .Values.cni.confDir | quote }} }
            # vfio's devices appear only once the NIC is bound.
            - { name: dev, mountPath: /dev }
            - { name: sys, mountPath: /sys }
      volumes:
        - { name: config, configMap: { name: tapwright } }
        - { name: run, hostPath: { path: /run/tapwright, type: DirectoryOrCreate } }
        - { name: netns, hostPath: { path: /run/netns, type: DirectoryOrCreate } }
        - { name: log, hostPath: { path: /var/log/tapwright, type: DirectoryOrCreate } }
        - { name: cni-bin, hostPath: { path: {{ .Values.cni.binDir | quote }}, type: DirectoryOrCreate } }
        - { name: cni-conf, hostPath: { path: {{ .Values.cni.confDir | quote }}, type: DirectoryOrCreate } }
        - { name: dev, hostPath: { path: /dev } }
        - { name: sys, hostPath: { path: /sys } }
