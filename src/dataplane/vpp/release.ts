import { withdrawAnnouncements } from "../../linux/announcements.ts";
import { removeOpenings } from "../../linux/netfilter/firewall-openings.ts";
import { removeMasquerade } from "../../linux/netfilter/masquerade.ts";
import { removeSourceCheck } from "../../linux/netfilter/source-rules.ts";
import type { Log } from "../../model/log.ts";
import { Problems } from "../../model/problems.ts";
import { removeHandovers } from "../../service/handover.ts";
import type { LocalNode } from "../local-node.ts";
import { notePodDevices } from "../recorded-pods.ts";

/** Gives the NICs back and ends VPP. This is safe to repeat, and to run after any crash. */
export async function releaseVpp(
  { takeover, vppProcess, parking, guard, records }: LocalNode,
  log: Log,
): Promise<void> {
  const names = takeover.record?.uplinks.map(({ nic }) => nic.name) ?? [];
  const warn = ({ message }: Error): void => void log.warn(`while restoring the host: ${message}`);
  // This holds the namespace open, in case VPP is all that still keeps it alive.
  parking.find();
  if (takeover.hasUnrecordedNic) {
    throw new Problems([
      "VPP has a NIC that no record describes. Nothing has been changed. docs/failures.md says how to give it back by hand.",
    ]);
  }
  if (names.length > 0) withdrawAnnouncements();
  if (takeover.source === "devices") log.warn("the takeover record is lost, so the taps say what the NICs were.");
  // From here on, the guard finishes the work if this process is killed.
  vppProcess.markServing(undefined);
  // Otherwise the NICs come first, since a VPP with many ports takes seconds to end.
  if (takeover.needsVppStopped) await vppProcess.stop().catch(warn);
  const { warnings, stranded } = await takeover.giveBack();
  for (const warning of warnings) warn(warning);
  if (names.length > 0) await notePodDevices(records, log);
  await vppProcess.stop();
  vppProcess.forgetFlows();
  if (stranded.length > 0) throw new Problems(stranded.map(({ message }) => `cannot give a NIC back: ${message}`));
  try {
    // An eBPF datapath has tables of these names too, but never beside a takeover.
    if (names.length > 0) {
      removeMasquerade();
      removeHandovers();
      removeSourceCheck();
      await removeOpenings().catch(warn);
    }
    parking.remove();
  } catch (error) {
    warn(error as Error);
  }
  await guard.remove().catch(warn);
  if (names.length > 0) log.info(`gave ${names.join(", ")} back to Linux`);
}
