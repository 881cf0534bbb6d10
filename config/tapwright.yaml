# One node of a two-node cluster. Only `node` and `uplinks` are required; docs/configuration.md lists every key.
node: a
dataplane: auto
uplinks:
  - name: eth0
    driver: auto
cluster:
  podCidrs: [10.244.0.0/16, "fd10:244::/48"]
  serviceCidrs: [10.96.0.0/12]
nodes:
  - { name: a, addresses: [192.168.0.1], podCidrs: [10.244.1.0/24, "fd10:244:0:1::/64"] }
  - { name: b, addresses: [192.168.0.2], podCidrs: [10.244.2.0/24, "fd10:244:0:2::/64"] }
