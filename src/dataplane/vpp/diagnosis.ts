/** What a VPP node tells people of itself. */

import { unmirroredRoutes } from "../../linux/nic/dependents.ts";
import type { Finding } from "../../model/findings.ts";
import { findings } from "../../model/findings.ts";
import type { Sample } from "../../model/sample.ts";
import { gauge } from "../../model/sample.ts";
import { JUMBO_MTU } from "../../uplink/drivers/driver.ts";
import { driverNamed } from "../../uplink/drivers/index.ts";
import { withDrivers } from "../../uplink/drivers/startup-settings.ts";
import { unfollowedPolicy } from "../../uplink/mirror/policy-routes.ts";
import { readCounters } from "../../vpp/counters.ts";
import { countDrops, recordDrops } from "../../vpp/drops.ts";
import { FlowFile } from "../../vpp/flow-file-kind.ts";
import type { Running } from "../../vpp/recorder.ts";
import { recordPackets } from "../../vpp/recorder.ts";
import type { UplinkView } from "../../vpp/uplink-view.ts";
import type { Diagnosis } from "../contract/diagnosis.ts";
import { LocalNode } from "../local-node.ts";
import type { ManagerStatus } from "./manager-status.ts";
import { managerStatus, managerWarnings } from "./manager-status.ts";
import type { VppParts } from "./parts.ts";
import { Uplinks } from "./uplinks.ts";

export const VETH_WARNING =
  "veths stand in for the taps, since /dev/net/tun could not be opened when the NIC was taken. They are slower and use more memory. Load the module tun, and release the node once.";

/** Returns what the host has been given since the takeover, and VPP cannot follow. */
function uplinkWarnings({ takeover, host }: LocalNode, views: readonly UplinkView[]): Finding[] {
  const taken = takeover.record?.uplinks ?? [];
  const ignored = [
    ...taken.flatMap(({ snapshot }) => unmirroredRoutes(snapshot).map((what) => `${snapshot.link.name}: ${what}`)),
    ...views.flatMap(({ name, index }) => unfollowedPolicy(host, [index]).map((what) => `${name}: ${what}`)),
  ];
  const beyondFrames = views.flatMap(({ name, mtu, driver, position }) => {
    const received = Math.max(JUMBO_MTU, taken[position]?.nic.mtu ?? 0);
    const isBeyond = driverNamed[driver].binds && mtu > received;
    return isBeyond
      ? `${name}: its MTU is ${mtu}, and ${driver} may receive only ${received} until VPP is restarted.`
      : [];
  });
  return [
    ...findings(
      "route-ignored",
      ignored.map((what) => `${what}. Linux would route some packets otherwise than VPP does.`),
    ),
    ...findings("mtu-too-large", beyondFrames),
  ];
}

export function vppDiagnosis(parts: VppParts, uplinks: Uplinks, flowFile: FlowFile): Diagnosis {
  const { vpp, local, mode, details, settings, selected } = parts;
  const running: Running = { vpp, pid: details.pid, paths: local.paths };
  const manager = (): ManagerStatus | undefined => managerStatus(withDrivers(settings, selected), local);
  return {
    status: () => ({
      uplinks: uplinks.views.map(({ name, driver, mac, mtu }) => ({ name, driver, mac, mtu })),
      details: { ...details, ports: mode.pods, hostPort: mode.host, manager: manager() },
    }),
    warnings: () => [
      ...findings("veth-ports", mode.pods === "veth" ? VETH_WARNING : undefined),
      ...findings("no-guard", local.guard.warning),
      ...managerWarnings(manager()),
      ...findings("flow-file", flowFile.warnings),
      ...findings("filter-refused", [...vpp.warnings]),
      ...findings("multicast-filters", uplinks.filterWarnings),
      ...uplinkWarnings(local, uplinks.views),
    ],
    drops: () => countDrops(local.paths),
    async samples() {
      const start = performance.now();
      await vpp.api.control_ping();
      const seconds = (performance.now() - start) / 1000;
      const counters = await readCounters(local.paths, (index) => vpp.name(index));
      const isPending = Number(Boolean(manager()?.pending));
      function* all(): Iterable<Sample> {
        yield gauge("vpp_api_latency_seconds", "How long VPP took to answer a ping for this scrape", seconds);
        yield gauge(
          "vpp_restart_pending",
          "1 while VPP is due for the restart that replacing its manager brings",
          isPending,
        );
        yield* counters;
      }
      return all();
    },
    recordDrops: () => recordDrops(running),
    recordPort: (name) => recordPackets(running, uplinks.views.find((each) => each.name === name)?.port ?? name),
  };
}
