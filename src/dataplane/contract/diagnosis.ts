import type { UplinkStatus } from "../../control/status.ts";
import type { Finding } from "../../model/findings.ts";
import type { CapturedPacket, Drop, Recorder } from "../../model/flow.ts";
import type { Sample } from "../../model/sample.ts";
/** What a dataplane tells people of itself. None of this changes what becomes of a packet. */
export interface Diagnosis {
  status(): DataplaneStatus;
  warnings(): Finding[];
  /** Returns the number of dropped packets by reason. */
  drops(): Promise<Record<string, number>>;
  samples(): Promise<Iterable<Sample>>;
  /** At most one recorder may be open at a time. */
  recordDrops(): Promise<Recorder<Drop>>;
  /** `name` is an uplink's in Linux, or a memif's in VPP. */
  recordPort(name: string): Promise<Recorder<CapturedPacket>>;
}

export interface DataplaneStatus {
  readonly uplinks: readonly UplinkStatus[];
  /** `status` shows these under the dataplane's name. */
  readonly details: object;
}
