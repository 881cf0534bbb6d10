# Made by `npm run manifests` from the Helm chart's templates/daemonset.yaml.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tapwright
  namespace: "kube-system"
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: tapwright }
  updateStrategy:
    rollingUpdate: { maxUnavailable: 1 }
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tapwright
    spec:
      serviceAccountName: tapwright
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      hostNetwork: true
      # The agent, the manager and the guard find VPP and one another under /proc.
      hostPID: true
      # This leaves time to give the NIC back.
      terminationGracePeriodSeconds: 120
      containers:
        - name: tapwright
          image: "tapwright:latest"
          # A node may have to start this container with no network.
          imagePullPolicy: IfNotPresent
          securityContext: { privileged: true }
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - { name: NODENAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: CNI_BIN_DIR, value: "/opt/cni/bin" }
            - { name: CNI_CONF_DIR, value: "/etc/cni/net.d" }
          resources:
            requests:
              cpu: 250m
              memory: 384Mi
          ports: [{ name: http, containerPort: 9474 }]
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
            - { name: cni-bin, mountPath: "/host/opt/cni/bin" }
            - { name: cni-conf, mountPath: "/host/etc/cni/net.d" }
            # vfio's devices appear only once the NIC is bound.
            - { name: dev, mountPath: /dev }
            - { name: sys, mountPath: /sys }
      volumes:
        - { name: config, configMap: { name: tapwright } }
        - { name: run, hostPath: { path: /run/tapwright, type: DirectoryOrCreate } }
        - { name: netns, hostPath: { path: /run/netns, type: DirectoryOrCreate } }
        - { name: log, hostPath: { path: /var/log/tapwright, type: DirectoryOrCreate } }
        - { name: cni-bin, hostPath: { path: "/opt/cni/bin", type: DirectoryOrCreate } }
        - { name: cni-conf, hostPath: { path: "/etc/cni/net.d", type: DirectoryOrCreate } }
        - { name: dev, hostPath: { path: /dev } }
        - { name: sys, hostPath: { path: /sys } }
