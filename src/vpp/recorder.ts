/** VPP's one packet recorder. It hands its packets over only as a file in its own /tmp, and only when it is stopped. */
import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { type CapturedPacket, RECORDER_ROOM, type Recorder } from "../model/flow.ts";
import type { RunPaths } from "../model/paths.ts";
import { packetsIn } from "../model/pcap.ts";
import type { Vpp } from "./session.ts";
import { ignoringRefusal } from "./wire.ts";

/** VPP records no more of a packet than this. */
const MAX_BYTES = 9000;
const ANY_INTERFACE = 0;

export interface Running {
  readonly vpp: Vpp;
  readonly pid: number;
  readonly paths: RunPaths;
}

/** Records the frames of one interface or, without a `link`, all that VPP drops. */
export async function recordPackets({ vpp, pid, paths }: Running, link?: string): Promise<Recorder<CapturedPacket>> {
  const { api } = vpp;
  const filename = `${paths.instance}.pcap`;
  const path = `/proc/${pid}/root/tmp/${filename}`;
  const start = (): Promise<unknown> =>
    api.pcap_trace_on({
      capture_rx: link !== undefined,
      capture_tx: link !== undefined,
      capture_drop: link === undefined,
      sw_if_index: link === undefined ? ANY_INTERFACE : vpp.index(link),
      max_packets: RECORDER_ROOM,
      max_bytes_per_packet: MAX_BYTES,
      free_data: true,
      filename,
    });
  // VPP refuses a stop if it has recorded nothing, or was not recording.
  const stop = (): Promise<unknown> => ignoringRefusal(["NO_SUCH_ENTRY", "VALUE_EXIST"], api.pcap_trace_off());
  async function throughFile(action: () => Promise<unknown>): Promise<CapturedPacket[]> {
    // VPP would make the file readable by all, and would follow a link that someone has put there.
    rmSync(path, { force: true });
    writeFileSync(path, "", { mode: 0o600, flag: "wx" });
    try {
      await action();
      return packetsIn(readFileSync(path));
    } finally {
      rmSync(path, { force: true });
    }
  }
  // An agent that was killed may have left it running.
  await throughFile(() => stop().then(start));
  return {
    async take() {
      // Both requests are sent at once, so that VPP hardly forwards between them.
      const items = await throughFile(() => Promise.all([stop(), start()]));
      return { items, overflowed: items.length >= RECORDER_ROOM };
    },
    async close() {
      await throughFile(stop);
    },
  };
}
