/** What can be wrong with a running node. `status`, Events, metrics and docs/symptoms.md all go by these codes. */

/** During an outage a new pod gets no working network. A problem harms some traffic, and a warning none as yet. */
export type Severity = "outage" | "problem" | "warning";

/** Every node reports the same finding if its scope is "cluster". */
export type FindingScope = "node" | "cluster";

/** A code never changes its meaning, since people's alerts name it. */
export const CODES = {
  "agent-starting": ["outage", "node"],
  "dataplane-down": ["outage", "node"],
  "dataplane-stalled": ["outage", "node"],
  "node-setup-failed": ["outage", "node"],
  "uplink-down": ["outage", "node"],
  "cannot-encrypt": ["outage", "node"],
  "no-pod-range": ["outage", "node"],
  "cni-config": ["outage", "node"],
  "policies-forbidden": ["outage", "cluster"],
  "second-uplink-down": ["problem", "node"],
  "config-refused": ["problem", "node"],
  "api-server-away": ["problem", "node"],
  "resource-failed": ["problem", "node"],
  "peer-unreachable": ["problem", "node"],
  "wireguard-key": ["problem", "node"],
  "record-unwritable": ["problem", "node"],
  "share-exhausted": ["problem", "node"],
  "health-check-port": ["problem", "node"],
  "route-ignored": ["problem", "node"],
  "memif-closed": ["problem", "node"],
  "pod-closed": ["problem", "node"],
  "interface-cut-off": ["problem", "node"],
  "not-announced": ["problem", "node"],
  "dns-not-held": ["problem", "node"],
  "policy-not-understood": ["problem", "cluster"],
  "policy-too-large": ["problem", "cluster"],
  "policies-stale": ["problem", "cluster"],
  "service-unserved": ["problem", "cluster"],
  "setting-ignored": ["warning", "node"],
  "node-address": ["warning", "node"],
  "peer-path": ["warning", "node"],
  "kubernetes-write-refused": ["warning", "cluster"],
  "veth-ports": ["warning", "node"],
  "no-guard": ["warning", "node"],
  "no-vpp-manager": ["warning", "node"],
  "vpp-restart-pending": ["warning", "node"],
  "filter-refused": ["warning", "node"],
  "multicast-filters": ["warning", "node"],
  "flow-file": ["warning", "node"],
  "mtu-too-large": ["warning", "node"],
  "no-fragment-program": ["warning", "node"],
  "firewall-drops": ["warning", "node"],
} as const satisfies Record<string, readonly [Severity, FindingScope]>;

export type Code = keyof typeof CODES;

/** One of Kubernetes' objects. */
export interface Subject {
  readonly kind: "NetworkPolicy" | "ClusterNetworkPolicy" | "Service";
  readonly namespace?: string | undefined;
  readonly name: string;
  readonly uid?: string | undefined;
}

export interface Finding {
  readonly code: Code;
  readonly severity: Severity;
  readonly scope: FindingScope;
  readonly message: string;
  /** The object at fault, which gets the Event in place of the Node. */
  readonly subject?: Subject;
  /** A healthy node has this one for a while, as it or a peer starts. */
  readonly expected?: boolean;
}

/** Returns a finding for each message that is given. */
export function findings(
  code: Code,
  messages: string | readonly (string | undefined)[] | undefined,
  more: Pick<Finding, "subject" | "expected"> = {},
): Finding[] {
  const [severity, scope] = CODES[code];
  return [messages].flat().flatMap((message) => (message ? { code, severity, scope, message, ...more } : []));
}

/** Returns the messages of the findings that have one of these severities. */
export const messagesOf = (all: readonly Finding[], ...severities: Severity[]): string[] =>
  all.flatMap(({ severity, message }) => (severities.includes(severity) ? message : []));

/** `key` is `namespace/name`, as Kubernetes' own clients key their objects. */
export function subjectAt(kind: Subject["kind"], key: string, uid?: string): Subject {
  const [name = "", namespace] = key.split("/").reverse();
  return { kind, namespace, name, uid };
}
