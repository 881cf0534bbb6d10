/** What is installed in a new cluster: tapwright, as the manual says to, and CoreDNS. */
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { parse, stringify } from "yaml";
import { COREDNS_IMAGE } from "../images.js";
import { ROOT } from "../machine.js";

export const DNS_ADDRESS = "10.96.0.10";

/** Copies the shipped manifests to `folder`, and lays `settings` over the config in their ConfigMap. */
export function writeManifests(folder, settings, root = ROOT) {
  cpSync(`${root}config/kubernetes`, folder, { recursive: true });
  const path = `${folder}/base/configmap.yaml`;
  const configMap = parse(readFileSync(path, "utf8"));
  configMap.data["tapwright.yaml"] = stringify({ ...parse(configMap.data["tapwright.yaml"]), ...settings });
  writeFileSync(path, stringify(configMap));
}

const COREFILE = `.:53 {
  errors
  ready
  kubernetes cluster.local in-addr.arpa ip6.arpa {
    pods insecure
    fallthrough in-addr.arpa ip6.arpa
    ttl 5
  }
  forward . /etc/resolv.conf
}`;

const labels = { "k8s-app": "kube-dns" };
const metadata = { name: "coredns", namespace: "kube-system" };
const rbac = "rbac.authorization.k8s.io";

const COREDNS_POD = {
  serviceAccountName: "coredns",
  dnsPolicy: "Default",
  priorityClassName: "system-cluster-critical",
  topologySpreadConstraints: [
    {
      maxSkew: 1,
      topologyKey: "kubernetes.io/hostname",
      whenUnsatisfiable: "ScheduleAnyway",
      labelSelector: { matchLabels: labels },
    },
  ],
  containers: [
    {
      name: "coredns",
      image: COREDNS_IMAGE,
      imagePullPolicy: "Never",
      args: ["-conf", "/etc/coredns/Corefile"],
      readinessProbe: { httpGet: { path: "/ready", port: 8181 }, periodSeconds: 2 },
      volumeMounts: [{ name: "config", mountPath: "/etc/coredns" }],
    },
  ],
  volumes: [{ name: "config", configMap: { name: "coredns" } }],
};

export const COREDNS = [
  { apiVersion: "v1", kind: "ServiceAccount", metadata },
  {
    apiVersion: `${rbac}/v1`,
    kind: "ClusterRole",
    metadata: { name: "coredns" },
    rules: [
      { apiGroups: [""], resources: ["endpoints", "services", "pods", "namespaces"], verbs: ["list", "watch"] },
      { apiGroups: ["discovery.k8s.io"], resources: ["endpointslices"], verbs: ["list", "watch"] },
    ],
  },
  {
    apiVersion: `${rbac}/v1`,
    kind: "ClusterRoleBinding",
    metadata: { name: "coredns" },
    roleRef: { apiGroup: rbac, kind: "ClusterRole", name: "coredns" },
    subjects: [{ kind: "ServiceAccount", ...metadata }],
  },
  { apiVersion: "v1", kind: "ConfigMap", metadata, data: { Corefile: COREFILE } },
  {
    apiVersion: "apps/v1",
    kind: "Deployment",
    metadata,
    spec: { replicas: 2, selector: { matchLabels: labels }, template: { metadata: { labels }, spec: COREDNS_POD } },
  },
  {
    apiVersion: "v1",
    kind: "Service",
    metadata: { ...metadata, name: "kube-dns", labels },
    spec: {
      clusterIP: DNS_ADDRESS,
      selector: labels,
      ports: ["UDP", "TCP"].map((protocol) => ({ name: `dns-${protocol.toLowerCase()}`, protocol, port: 53 })),
    },
  },
];
