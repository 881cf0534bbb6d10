/** The CNI specification, 0.3.1 to 1.1.0: from a runtime's request to its answer. */
import { z } from "zod";
import { defaultPrefix, familyOf, hostPrefix } from "../model/address.ts";
import type { Pod } from "../model/pod.ts";
import { bandwidthOf, hostPortsOf } from "./capabilities.ts";
import { CniError, CODE } from "./error.ts";
import type { Annotations } from "./memif.ts";

/** The plugin answers VERSION itself, with the same list. */
export const VERSIONS = ["0.3.1", "0.4.0", "1.0.0", "1.1.0"] as const;

export type Attachment = Pick<Pod, "containerId" | "ifName">;
export type PodRequest = Pick<
  Pod,
  "containerId" | "ifName" | "netns" | "network" | "hostPorts" | "bandwidth" | "workload" | "memif"
> & {
  /** These are given if the runtime passes the pod's annotations on. */
  readonly annotations?: Annotations | undefined;
};

/** What the agent does for the plugin. */
export interface PodService {
  add(request: PodRequest): Promise<{ pod: Pod; mtu: number; mac: string }>;
  /** Succeeds for a pod that is unknown. */
  remove(attachment: Attachment): Promise<void>;
  /** Throws unless the pod is as `add` left it. */
  check(attachment: Attachment): Promise<Pod>;
  /** Removes every other pod of the network. */
  keepOnly(network: string, valid: Attachment[]): Promise<void>;
  /** Why no pod could be added now. */
  unavailable(): string | undefined;
}

type Environment = Readonly<Record<string, string | undefined>>;

const list = z.array(z.looseObject({})).nullish();
const networkConfig = z.looseObject({
  cniVersion: z.string(),
  name: z.string().regex(/^[a-z0-9][\w.-]{0,254}$/i),
  runtimeConfig: z
    .looseObject({
      portMappings: z.unknown().optional(),
      bandwidth: z.unknown().optional(),
      "io.kubernetes.cri.pod-annotations": z.record(z.string(), z.string()).nullish(),
    })
    .nullish(),
  prevResult: z.looseObject({ interfaces: list, ips: list, routes: list }).nullish(),
  "cni.dev/valid-attachments": z.array(z.object({ containerID: z.string(), ifname: z.string() })).nullish(),
});
type NetworkConfig = z.infer<typeof networkConfig>;

const SINCE: Readonly<Record<string, string>> = {
  ADD: "0.3.1",
  DEL: "0.3.1",
  CHECK: "0.4.0",
  GC: "1.1.0",
  STATUS: "1.1.0",
};

function variable(environment: Environment, name: string, form: RegExp): string {
  const value = environment[name] ?? "";
  if (!form.test(value) || (name === "CNI_IFNAME" && Buffer.byteLength(value) > 15)) {
    throw new CniError(
      CODE.ENVIRONMENT,
      value ? `${name} is not valid: ${JSON.stringify(value.slice(0, 300))}` : `${name} is not set`,
    );
  }
  return value;
}

const attachmentOf = (environment: Environment): Attachment => ({
  containerId: variable(environment, "CNI_CONTAINERID", /^[a-z0-9][\w.-]{0,254}$/i),
  ifName: variable(environment, "CNI_IFNAME", /^(?!\.\.?$)[^\s/:%]+$/),
});

/** Kubernetes' runtimes name the pod in CNI_ARGS. Anything there that is no Kubernetes name is passed over. */
function workloadOf({ CNI_ARGS = "" }: Environment): Pick<Pod, "workload"> {
  const value = (key: string): string | undefined =>
    new RegExp(`(?:^|;)K8S_POD_${key}=([\\w.-]{1,253})(?:;|$)`).exec(CNI_ARGS)?.[1];
  const [namespace, name, uid] = ["NAMESPACE", "NAME", "UID"].map(value);
  return namespace && name ? { workload: { namespace, name, ...(uid && { uid }) } } : {};
}

async function add(environment: Environment, config: NetworkConfig, pods: PodService): Promise<object> {
  const netns = variable(environment, "CNI_NETNS", /^\/.{0,4000}$/);
  const { pod, mtu, mac } = await pods.add({
    ...attachmentOf(environment),
    netns,
    network: config.name,
    ...hostPortsOf(config.runtimeConfig?.portMappings),
    ...bandwidthOf(config.runtimeConfig?.bandwidth),
    ...workloadOf(environment),
    annotations: config.runtimeConfig?.["io.kubernetes.cri.pod-annotations"] ?? undefined,
  });
  const { cniVersion, prevResult: before } = config;
  const interfaces = before?.interfaces ?? [];
  const ips = pod.addresses.map((address) => ({
    ...(cniVersion < "1.0.0" && { version: String(familyOf(address)) }),
    address: hostPrefix(address),
    interface: interfaces.length,
  }));
  return {
    ...before,
    cniVersion,
    interfaces: [
      ...interfaces,
      { name: pod.ifName, sandbox: netns, ...(mac && { mac }), ...(cniVersion >= "1.1.0" && { mtu }) },
    ],
    ips: [...(before?.ips ?? []), ...ips],
    routes: [...(before?.routes ?? []), ...pod.addresses.map((address) => ({ dst: defaultPrefix(familyOf(address)) }))],
  };
}

async function check(environment: Environment, { prevResult }: NetworkConfig, pods: PodService): Promise<void> {
  const pod = await pods.check(attachmentOf(environment));
  const expected = prevResult?.ips?.map(({ address }) => address);
  const other = pod.addresses.find((address) => expected && !expected.includes(hostPrefix(address)));
  if (other) throw new CniError(CODE.FAILED, `the pod has ${other}, which prevResult does not list`);
}

async function collect(config: NetworkConfig, pods: PodService): Promise<void> {
  const valid = config["cni.dev/valid-attachments"];
  // An absent list is not an empty one: taking it so would cut off every pod.
  if (valid === undefined) throw new CniError(CODE.CONFIG, "GC needs cni.dev/valid-attachments");
  await pods.keepOnly(
    config.name,
    (valid ?? []).map(({ containerID, ifname }) => ({ containerId: containerID, ifName: ifname })),
  );
}

function parse(input: string): NetworkConfig {
  let json: unknown;
  try {
    json = JSON.parse(input);
  } catch (error) {
    throw new CniError(CODE.DECODE, `the network config is not JSON: ${(error as Error).message}`);
  }
  const config = networkConfig.safeParse(json);
  if (!config.success)
    throw new CniError(CODE.CONFIG, `the network config is not valid: ${z.prettifyError(config.error)}`);
  return config.data;
}

export async function answer(
  environment: Environment,
  input: string,
  pods: PodService,
): Promise<{ ok: boolean; output?: object }> {
  let cniVersion: string = VERSIONS[3];
  try {
    const command = variable(environment, "CNI_COMMAND", /^(ADD|DEL|CHECK|GC|STATUS)$/);
    const config = parse(input);
    if (!VERSIONS.some((each) => each === config.cniVersion)) {
      throw new CniError(CODE.VERSION, `CNI ${config.cniVersion} is not supported. Use one of ${VERSIONS.join(", ")}.`);
    }
    ({ cniVersion } = config);
    if (cniVersion < (SINCE[command] ?? ""))
      throw new CniError(CODE.VERSION, `${command} needs CNI ${SINCE[command]} or later`);
    if (command === "ADD") return { ok: true, output: await add(environment, config, pods) };
    if (command === "DEL") await pods.remove(attachmentOf(environment));
    if (command === "CHECK") await check(environment, config, pods);
    if (command === "GC") await collect(config, pods);
    const reason = command === "STATUS" && pods.unavailable();
    if (reason) throw new CniError(CODE.UNAVAILABLE, reason);
    return { ok: true };
  } catch (error) {
    return {
      ok: false,
      output: { cniVersion, code: error instanceof CniError ? error.code : CODE.FAILED, msg: (error as Error).message },
    };
  }
}

/** Stands in for the agent's pods while there are none to be had. The runtime shows the reason to the pod's owner. */
export function refusingPods(why: () => string): PodService {
  const refuse = (): Promise<never> => Promise.reject(new CniError(CODE.LATER, why()));
  return { add: refuse, remove: refuse, check: refuse, keepOnly: refuse, unavailable: why };
}
