apiVersion: apps/v1
kind: DaemonSet
metadata: { name: tapwright }
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: tapwright }
  updateStrategy:
    rollingUpdate: { maxUnavailable: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tapwright }
    spec:
      serviceAccountName: tapwright
      priorityClassName: system-node-critical
      nodeSelector: { kubernetes.io/os: linux }
      tolerations: [{ operator: Exists }]
      hostNetwork: true
      # For pods' namespaces under /proc, and to name the programs that hold the NIC.
      hostPID: true
      # A kill before the NIC is back would leave that to the next container.
      terminationGracePeriodSeconds: 120
      containers:
        - name: tapwright
          image: tapwright
          imagePullPolicy: IfNotPresent
          securityContext: { privileged: true }
          env:
            - { name: NODENAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
          resources:
            requests: { cpu: 500m, memory: 1Gi }
          readinessProbe:
            httpGet: { host: 127.0.0.1, port: 9474, path: /readiness }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { host: 127.0.0.1, port: 9474, path: /liveness }
            initialDelaySeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - { name: config, mountPath: /etc/tapwright, readOnly: true }
            - { name: run, mountPath: /run/tapwright, mountPropagation: Bidirectional }
            - { name: netns, mountPath: /run/netns, mountPropagation: HostToContainer }
            - { name: log, mountPath: /var/log/tapwright }
            - { name: cni-bin, mountPath: /host/opt/cni/bin }
            - { name: cni-conf, mountPath: /host/etc/cni/net.d }
            # vfio's devices appear only once the NIC is bound.
            - { name: dev, mountPath: /dev }
            - { name: sys, mountPath: /sys }
      volumes:
        - { name: config, configMap: { name: tapwright } }
        - { name: run, hostPath: { path: /run/tapwright, type: DirectoryOrCreate } }
        - { name: netns, hostPath: { path: /run/netns, type: DirectoryOrCreate } }
        - { name: log, hostPath: { path: /var/log/tapwright, type: DirectoryOrCreate } }
        - { name: cni-bin, hostPath: { path: /opt/cni/bin, type: DirectoryOrCreate } }
        - { name: cni-conf, hostPath: { path: /etc/cni/net.d, type: DirectoryOrCreate } }
        - { name: dev, hostPath: { path: /dev } }
        - { name: sys, hostPath: { path: /sys } }
