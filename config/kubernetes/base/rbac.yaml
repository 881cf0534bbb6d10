apiVersion: v1
kind: ServiceAccount
metadata: { name: tapwright }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: tapwright }
rules:
  - { apiGroups: [""], resources: [nodes, services], verbs: [list, watch] }
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: tapwright }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tapwright }
subjects:
  - { kind: ServiceAccount, name: tapwright, namespace: kube-system }
