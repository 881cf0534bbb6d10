apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-system
resources: [rbac.yaml, configmap.yaml, daemonset.yaml]
images:
  # Build it with `npm run image`, push it, and name it here.
  - { name: tapwright, newName: localhost/tapwright, newTag: latest }
