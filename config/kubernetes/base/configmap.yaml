apiVersion: v1
kind: ConfigMap
metadata: { name: tapwright }
data:
  tapwright.yaml: |
    logDir: /var/log/tapwright
    # Name the NIC that may be taken. Until then the agent refuses to start.
    uplinks: []
    cluster:
      podCidrs: [10.244.0.0/16]
      serviceCidrs: [10.96.0.0/12]
    # Without kube-proxy, add the API server's real address: { server: "https://192.168.0.10:6443" }
    kubernetes: {}
