# Kubernetes' tests that do not pass, with their causes. `fails` names the clusters on which tapwright is at fault, and
# `cannotRun` those on which the rig or its kernel is. A failure off this list fails the run, and so does a pass on it.

- cause: A host's packets to its own NodePorts are not translated.
  fails: [ebpf, vpp, mixed]
  tests:
    - "Networking Granular Checks: Services should function for node-Service: http"
    - "Networking Granular Checks: Services should function for node-Service: udp"
    - "Networking Granular Checks: Services should function for service endpoints using hostNetwork"
    - "Networking Granular Checks: Services should support basic nodePort: udp functionality"
    - "Networking Granular Checks: Services should update nodePort: http"
    - "Networking Granular Checks: Services should update nodePort: udp"
    - "Granular Checks: Services Secondary IP Family should function for node-Service: http"
    - "Granular Checks: Services Secondary IP Family should function for node-Service: udp"
    - "Granular Checks: Services Secondary IP Family should function for service endpoints using hostNetwork"

- cause: Host ports answer neither on 127.0.0.1 nor to the host itself.
  fails: [ebpf, vpp, mixed]
  tests:
    - HostPort validates that there is no conflict between pods with same hostPort but different hostIP and protocol

- cause: Nothing serves a Service's healthCheckNodePort.
  fails: [ebpf, vpp, mixed]
  tests:
    - Services should fail health check node port if there are only terminating endpoints

- cause: On VPP, affinity is a hash of the client's address, and never expires.
  fails: [vpp]
  tests:
    - Services should have session affinity timeout work for NodePort service
    - Services should have session affinity timeout work for service with type clusterIP

- cause: The kernel that the list was made on has no SCTP, so their servers never start. tapwright serves no SCTP Service.
  cannotRun: [ebpf, vpp, mixed]
  tests:
    - "Networking Granular Checks: Pods should function for intra-pod communication: sctp"
    - "Networking Granular Checks: Services should function for endpoint-Service: sctp"
    - "Networking Granular Checks: Services should function for pod-Service: sctp"
    - "Granular Checks: Services Secondary IP Family should function for pod-Service: sctp"

- cause: Upstream skips these everywhere, since its client cannot dial SCTP from a node.
  cannotRun: [ebpf, vpp, mixed]
  tests:
    - "Networking Granular Checks: Pods should function for node-pod communication: sctp"
    - "Networking Granular Checks: Services should function for node-Service: sctp"

- cause: They restart a pod of the API server or of kube-proxy. Here the first is a plain process, and the second is absent.
  cannotRun: [ebpf, vpp, mixed]
  tests:
    - Services should work after restarting apiserver
    - Services should work after restarting kube-proxy

- cause: It needs three nodes, and these clusters have two. It also needs healthCheckNodePort.
  cannotRun: [ebpf, vpp, mixed]
  tests:
    - Services should implement NodePort and HealthCheckNodePort correctly when ExternalTrafficPolicy changes
