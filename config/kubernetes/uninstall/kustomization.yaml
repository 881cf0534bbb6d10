# Replaces each node's agent with a pod that releases the node and removes the CNI plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - target: { kind: DaemonSet }
    patch: |
      - { op: add, path: /spec/template/spec/containers/0/args, value: [uninstall] }
      - { op: remove, path: /spec/template/spec/containers/0/livenessProbe }
      - { op: replace, path: /spec/template/spec/containers/0/readinessProbe, value: { exec: { command: [test, -e, /tmp/uninstalled] } } }
