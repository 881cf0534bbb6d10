import type { Namespace } from "../../linux/namespace.ts";
import { type Settings } from "../../model/settings.ts";
import type { Selected } from "../../uplink/drivers/startup-settings.ts";
import { type PortModes } from "../../vpp/ports.ts";
import type { Vpp } from "../../vpp/session.ts";
import type { Watchdog } from "../../vpp/watchdog.ts";
import type { DataplaneContext } from "../contract/lifecycle.ts";
import type { LocalNode } from "../local-node.ts";

export interface VppParts {
  readonly vpp: Vpp;
  readonly local: LocalNode;
  readonly settings: Settings;
  readonly parking: Namespace;
  readonly mode: PortModes;
  /** The drivers that this VPP was started for. */
  readonly selected: readonly Selected[];
  readonly details: { readonly pid: number; readonly version: string };
  /** These say why this VPP has no WireGuard or no memif, if it has not. */
  readonly cannotEncrypt: string | undefined;
  readonly noMemif: string | undefined;
  /** These are absent for `plan` and `verify`, which only look. */
  readonly context: DataplaneContext | undefined;
  readonly watchdog: Watchdog | undefined;
  readonly onClose: () => void;
}
