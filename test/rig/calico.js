/** The values that Calico VPP's stock ConfigMap sets, with the lab's uplink. */
export const STOCK_ENVIRONMENT = {
  NODENAME: "a",
  SERVICE_PREFIX: "10.96.0.0/12",
  CALICOVPP_INTERFACES: JSON.stringify({
    maxPodIfSpec: { rx: 10, tx: 10, rxqsz: 1024, txqsz: 1024 },
    defaultPodIfSpec: { rx: 1, tx: 1, isl3: true },
    vppHostTapSpec: { rx: 1, tx: 1, rxqsz: 1024, txqsz: 1024, isl3: false },
    uplinkInterfaces: [{ interfaceName: "eth0", vppDriver: "af_packet" }],
  }),
  CALICOVPP_INITIAL_CONFIG: JSON.stringify({ vppStartupSleepSeconds: 1, corePattern: "/var/lib/vpp/vppcore.%e.%p" }),
  CALICOVPP_CONFIG_TEMPLATE: [
    "unix { nodaemon full-coredump cli-listen /var/run/vpp/cli.sock pidfile /run/vpp/vpp.pid exec /etc/vpp/startup.exec }",
    "api-trace { on }",
    "cpu { workers 0 }",
    "socksvr { socket-name /var/run/vpp/vpp-api.sock }",
    "plugins { plugin default { enable } plugin dpdk_plugin.so { disable } plugin ping_plugin.so { disable }",
    "  plugin bpf_trace_filter.so { enable } plugin dispatch_trace_plugin.so { enable } }",
    "buffers { buffers-per-numa 131072 }",
  ].join("\n"),
};
