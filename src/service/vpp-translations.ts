/** cnat's translations, changed so that a TCP connection outlives the removal of its backend. */
import {
  type CnatEndpoint,
  CnatLbType,
  CnatTranslationFlags,
  IpFlowHashConfigV2,
} from "../../vpp-api/generated/types.ts";
import type { Init } from "../../vpp-api/index.ts";
import { fromBytes, hostPrefix } from "../model/address.ts";
import { PROTOCOLS } from "../model/policy.ts";
import { type Endpoint, endpointText, frontendKey } from "../model/service.ts";
import { defineKind, type Handler, handle } from "../reconcile/kind.ts";
import { OPERATIONS } from "../vpp/api.ts";
import type { Vpp } from "../vpp/session.ts";
import { fromAddress, ignoringRefusal, NONE, toAddress, toPrefix } from "../vpp/wire.ts";

interface Translation extends Endpoint {
  readonly protocol: number;
  /** Never empty: VPP would abort. */
  readonly backends: readonly Endpoint[];
  /** Backends are chosen by the client's address alone. */
  readonly sticky: boolean;
}

export const translation = defineKind<Translation>("vpp-translation", frontendKey);

/** A service without backends leads to this port of the host, which is reserved, so that Linux refuses. */
export const CLOSED_PORT = 65535;
/** IANA keeps this protocol number from use. */
const RESERVED_PROTOCOL = 255;
const { CNAT_LB_TYPE_DEFAULT: SPREAD, CNAT_LB_TYPE_MAGLEV: CONSISTENT } = CnatLbType;

const toEndpoint = ({ address, port }: Endpoint): Init<CnatEndpoint> => ({
  addr: toAddress(address),
  sw_if_index: NONE,
  port,
});

/**
 * cnat has a record for each backend of a translation, and ends a record's sessions when it frees it. If a backend is
 * listed twice and then once, cnat loses the first record without freeing it, and so those sessions live on. Returns
 * the lists to give cnat, one after the other. On a VPP without this quirk they do no harm, and `DrainCheck` names
 * what is lost.
 */
const draining = (staying: readonly Endpoint[], leaving: readonly Endpoint[]): (readonly Endpoint[])[] => [
  [...staying, ...leaving, ...leaving],
  [...staying, ...leaving],
  staying,
];

/** Gives the backends whose connections are to be spared. A UDP flow is meant to move. */
function leavingBackends(wanted: Translation, current: Translation): Endpoint[] {
  if (wanted.protocol !== PROTOCOLS.tcp) return [];
  const staying = new Set(wanted.backends.map(endpointText));
  return current.backends.filter((each) => !staying.has(endpointText(each)) && each.port !== CLOSED_PORT);
}

/**
 * The second record is freed in the end, so no connection may open while it exists. VPP forwards packets between two
 * requests, unless it happens to read them together. Only its command line takes several updates in one request.
 */
async function drain({ api }: Vpp, spec: Translation, leaving: readonly Endpoint[]): Promise<void> {
  const frontend = `proto TCP real ${spec.address} ${spec.port} noclient ${spec.sticky ? "maglev" : "default"}`;
  // The command leaves the source as garbage unless it is given.
  const paths = (backends: readonly Endpoint[]): string =>
    backends.map(({ address, port }) => `to 0.0.0.0 0->${address} ${port}`).join(" ");
  const commands = draining(spec.backends, leaving).map((list) => `cnat translation add ${frontend} ${paths(list)}`);
  await api.cli_inband({ cmd: commands.join("\n") });
}

/**
 * A lost record still names its translation's slot, and VPP crashes if that slot is empty when the backend's route
 * changes. So a slot is never left empty. This translation, which no packet matches, holds it until it is needed again.
 */
const placeholder = (slot: number): Translation => ({
  address: fromBytes(Uint8Array.of(127, slot >> 16, slot >> 8, slot)),
  port: 0,
  protocol: RESERVED_PROTOCOL,
  backends: [{ address: "0.0.0.0", port: 0 }],
  sticky: false,
});

async function putTranslation({ api }: Vpp, spec: Translation): Promise<number> {
  const { protocol, backends, sticky } = spec;
  const { id } = await api.cnat_translation_update({
    translation: {
      vip: toEndpoint(spec),
      ip_proto: protocol,
      is_real_ip: 1,
      // Without a route of cnat's own.
      flags: CnatTranslationFlags.CNAT_TRANSLATION_NO_CLIENT,
      lb_type: sticky ? CONSISTENT : SPREAD,
      flow_hash_config: sticky ? IpFlowHashConfigV2.IP_API_V2_FLOW_HASH_SRC_IP : 0,
      paths: backends.map((backend) => ({ dst_ep: toEndpoint(backend), src_ep: { sw_if_index: NONE } })),
    },
  });
  return id;
}

/** No packet is ever for this backend. */
const WITNESS: Endpoint = { address: "127.255.255.254", port: 0 };
const LAST_SLOT = 0xffffff;

/** Finds out whether this VPP has the quirk that `draining` leans on. It is asked when the first backend leaves. */
export class DrainCheck {
  readonly #vpp: Vpp;
  #checked: Promise<void> | undefined;
  #isLacking = false;

  constructor(vpp: Vpp) {
    this.#vpp = vpp;
  }

  get warnings(): string[] {
    const lost =
      "this VPP ends the TCP connections to a backend as soon as that leaves its service. VPP 26.06 keeps them.";
    return this.#isLacking ? [lost] : [];
  }

  run(): Promise<void> {
    return (this.#checked ??= this.#check().catch((error: unknown) => {
      // The failed update is tried again, and must not get the same answer for ever.
      this.#checked = undefined;
      throw error;
    }));
  }

  /** A record keeps an entry in table 0 for its backend, so a lost one shows there. */
  async #check(): Promise<void> {
    const request = { table_id: 0, exact: 1, prefix: toPrefix(hostPrefix(WITNESS.address)) };
    const isKept = async (): Promise<boolean> =>
      (await ignoringRefusal(["NO_SUCH_ENTRY"], this.#vpp.api.ip_route_lookup_v2(request))) !== undefined;
    if (await isKept()) return;
    const spec = placeholder(LAST_SLOT);
    for (const backends of [[WITNESS], ...draining(spec.backends, [WITNESS])])
      await putTranslation(this.#vpp, { ...spec, backends });
    this.#isLacking = !(await isKept());
  }
}

/** A translation can carry no mark, so all count as ours. */
export function translations(vpp: Vpp, drainCheck: DrainCheck): Handler {
  const { api } = vpp;
  const slots = new Map<string, number>();
  let spareSlots: number[] = [];
  const put = (spec: Translation): Promise<number> => putTranslation(vpp, spec);
  /** The two requests go out together, and VPP fills the slot that it has freed last. */
  const putInto = async (id: number | undefined, spec: Translation): Promise<number> =>
    (await Promise.all([id === undefined ? undefined : api.cnat_translation_del({ id }), put(spec)]))[1];
  return handle(translation, {
    async list() {
      const specs: Translation[] = [];
      slots.clear();
      spareSlots = [];
      for await (const row of api.cnat_translation_dump()) {
        const { id, vip, ip_proto, lb_type, paths } = row.translation;
        const protocol: number = ip_proto;
        if (protocol === RESERVED_PROTOCOL) {
          spareSlots.push(id);
          continue;
        }
        const backends = paths.map(({ dst_ep }) => ({ address: fromAddress(dst_ep.addr), port: dst_ep.port }));
        const address = fromAddress(vip.addr);
        const spec = { address, port: vip.port, protocol, backends, sticky: lb_type === CONSISTENT };
        slots.set(frontendKey(spec), id);
        specs.push(spec);
      }
      return specs;
    },
    fingerprint: () => vpp.digest(OPERATIONS.cnat_translation_dump),
    async create(spec) {
      slots.set(frontendKey(spec), await putInto(spareSlots.pop(), spec));
    },
    async update(spec, current) {
      const key = frontendKey(spec);
      // How backends are chosen is fixed when a translation is made.
      if (spec.sticky !== current.sticky) {
        slots.set(key, await putInto(slots.get(key), spec));
        return;
      }
      const leaving = leavingBackends(spec, current);
      if (leaving.length === 0) {
        await put(spec);
        return;
      }
      await drain(vpp, spec, leaving);
      await drainCheck.run();
    },
    async remove(spec) {
      const slot = slots.get(frontendKey(spec));
      slots.delete(frontendKey(spec));
      if (slot !== undefined) spareSlots.push(await putInto(slot, placeholder(slot)));
    },
    showCommand: () => "vppctl show cnat translation",
  });
}
