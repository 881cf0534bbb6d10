apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-system
resources: [rbac.yaml, admission.yaml, configmap.yaml, daemonset.yaml, manager.yaml]
images:
  # Build it with `npm run image`, push it, and name it here.
  - { name: tapwright, newName: localhost/tapwright, newTag: latest }
  # The VPP manager runs from the same image. Changing its tag restarts VPP on every node, so it has a line of its own.
  - { name: tapwright-vpp, newName: localhost/tapwright, newTag: latest }
