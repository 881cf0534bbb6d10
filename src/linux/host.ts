import { isDeepStrictEqual } from "node:util";
import { addressOf, hostPrefix, isLinkLocal6 } from "../model/address.ts";
import { forEachInSlices } from "../model/slices.ts";
import { HostRoutes, isHostRoute } from "./host-routes.ts";
import { Namespace } from "./namespace.ts";
import { type Address, IFA_F, listAddresses, RTM_DELADDR, RTM_NEWADDR } from "./netlink/address.ts";
import { isUp, type Link, LOOPBACK, listLinks, parseLink, RTM_DELLINK, RTM_NEWLINK } from "./netlink/link.ts";
import {
  isOurNeighbour,
  isPermanent,
  listNeighbours,
  type Neighbour,
  parseNeighbour,
  RTM_DELNEIGH,
  RTM_NEWNEIGH,
} from "./netlink/neighbour.ts";
import { type Route, RTM_DELROUTE, RTM_NEWROUTE } from "./netlink/route.ts";
import { isOtherTable, type PolicyRouting, RTM_DELRULE, RTM_NEWRULE, readPolicyRouting } from "./netlink/rules.ts";
import { Netlink, type NetlinkMessage } from "./netlink/socket.ts";

/** Links, neighbours, and the addresses, routes and rules of both families. */
const GROUPS = 0x1 | 0x4 | 0x10 | 0x40 | 0x80 | 0x100 | 0x400 | 0x40000;

export interface HostChanges {
  /** The links that have changed, come or gone, or whose addresses have. A renamed one is listed under both names. */
  readonly links: readonly Link[];
  /** Whether a static or link-local neighbour has changed. */
  readonly neighbours: boolean;
  /** Whether a rule has changed, or a route that one leads to. */
  readonly policy: boolean;
  /** The prefixes whose routes have changed. */
  readonly prefixes: ReadonlySet<string>;
  /** Whether an address has had an event, even one that only renewed its lifetime. */
  readonly renewed: boolean;
}

const neighbourKey = ({ link, address }: Pick<Neighbour, "link" | "address">): string => `${link} ${address}`;

/** A lifetime that is renewed, as each router advertisement does, changes nothing for the dataplane. */
const addressKey = ({ link, prefix, flags }: Address): string =>
  `${link} ${prefix} ${flags & (IFA_F.TENTATIVE | IFA_F.DADFAILED)}`;

/** Returns what matters of a neighbour to the dataplane, which is nothing for most. */
const summaryOf = (neighbour: Neighbour | undefined): string =>
  neighbour && (isPermanent(neighbour) || isLinkLocal6(neighbour.address))
    ? `${neighbour.mac} ${isPermanent(neighbour)}`
    : "";

/**
 * The host's own configuration, without what tapwright added to it. Events keep it current at a cost per change. It
 * changes only in `refresh`, so that work which is done in slices sees one state throughout.
 */
export class Host {
  readonly links = new Map<number, Link>();
  addresses: Address[] = [];
  /** The neighbours that have a MAC. */
  readonly neighbours = new Map<string, Neighbour>();
  policy: PolicyRouting = { rules: [], routes: [] };
  readonly #routes = new HostRoutes();
  #queue: NetlinkMessage[] = [];
  /** This is set while events alone would not give the host's state: at first, and after some were lost. */
  #stale = true;
  #changed = { links: [] as Link[], neighbours: false, policy: false, renewed: false };
  #policyIsStale = false;
  #events: Netlink | undefined;
  #drain: () => void = () => {};

  static async read(): Promise<Host> {
    const host = new Host();
    await host.refresh();
    return host;
  }

  /** The main table, by prefix. */
  get routes(): ReadonlyMap<string, readonly Route[]> {
    return this.#routes.byPrefix;
  }

  /** Whether events keep this current, so that a `refresh` without `everything` misses nothing. */
  get isWatched(): boolean {
    return this.#events !== undefined;
  }

  /** Starts listening. `changed` only marks work; `refresh` hands the changes over. */
  watch(changed: () => void): void {
    this.#events = new Netlink();
    const event = (message: NetlinkMessage): void => {
      const { type, body } = message;
      const isRoute = type === RTM_NEWROUTE || type === RTM_DELROUTE;
      const mayBeRuled = isRoute && this.policy.rules.length > 0 && isOtherTable(body.readUInt8(4));
      if (mayBeRuled || type === RTM_NEWRULE || type === RTM_DELRULE) {
        this.#policyIsStale = true;
        // A rule may differ from the one that it replaces in more than `policy` has of it.
        this.#changed.policy ||= !isRoute;
        return changed();
      }
      if (isRoute && !isHostRoute(body)) return;
      if ((type === RTM_NEWNEIGH || type === RTM_DELNEIGH) && isOurNeighbour(body)) {
        const gone = type === RTM_DELNEIGH ? parseNeighbour(body) : undefined;
        if (!gone || !this.#isPolicyGateway(gone)) return;
      }
      this.#queue.push({ ...message, body: Buffer.from(body) });
      changed();
    };
    this.#drain = this.#events.subscribe(GROUPS, event, () => {
      this.#stale = true;
      changed();
    });
  }

  close(): void {
    this.#events?.close();
    this.#events = undefined;
    this.#drain = () => {};
  }

  /** Applies the events that have come or, with `everything`, reads the host afresh. Returns what has changed. */
  async refresh(everything = false): Promise<HostChanges> {
    this.#drain();
    const events = this.#queue;
    const whole = everything || this.#stale;
    this.#queue = [];
    this.#stale = false;
    const { policy } = this;
    try {
      await forEachInSlices(events, (event) => this.#apply(event));
      if (whole) this.#readLinks();
      if (whole || this.#changed.renewed) this.#readAddresses();
      if (whole) this.#readNeighbours();
      if (whole || this.#routes.doubtful) await this.#routes.read();
      // Linux drops IPv4 routes without an event when their link or their source goes.
      const mayHaveLost = policy.routes.length > 0 && this.#changed.links.length > 0;
      if (whole || this.#policyIsStale || mayHaveLost) this.policy = readPolicyRouting(Namespace.own.netlink);
      this.#policyIsStale = false;
    } catch (error) {
      this.#stale = true;
      throw error;
    }
    const changes = {
      ...this.#changed,
      policy: this.#changed.policy || !isDeepStrictEqual(policy, this.policy),
      prefixes: this.#routes.takeChanged(),
    };
    this.#changed = { links: [], neighbours: false, policy: false, renewed: false };
    return changes;
  }

  link(name: string): Link | undefined {
    const links = [...this.links.values()];
    return links.find((link) => link.name === name) ?? links.find((link) => link.altNames.includes(name));
  }

  neighbour(link: number, address: string): Neighbour | undefined {
    return this.neighbours.get(neighbourKey({ link, address }));
  }

  /** Returns a link's addresses, leaving out those that another machine turned out to hold. */
  addressesOf(link: number): Address[] {
    return this.addresses.filter((address) => address.link === link && !(address.flags & IFA_F.DADFAILED));
  }

  /** Returns those of a link's addresses that can be a source now. */
  usableAddressesOf(link: number): Address[] {
    return this.addressesOf(link).filter(({ flags }) => !(flags & IFA_F.TENTATIVE));
  }

  /** Returns those of these addresses that the host has on no NIC, but on its loopback or on a dummy device. */
  floating(wanted: readonly string[]): string[] {
    const isVirtual = (link: Link | undefined): boolean => link?.type === LOOPBACK || link?.kind === "dummy";
    const held = this.addresses
      .filter(({ link }) => isVirtual(this.links.get(link)))
      .map(({ prefix }) => addressOf(prefix));
    return wanted.filter((address) => held.includes(address));
  }

  /** Returns every address at which others can reach the host, as a host prefix. */
  localPrefixes(): string[] {
    const reachable = this.addresses.filter(({ prefix }) => !isLinkLocal6(prefix) && !/^(127\.|::1\/)/.test(prefix));
    return reachable.map(({ prefix }) => hostPrefix(addressOf(prefix)));
  }

  #isPolicyGateway({ link, address }: Neighbour): boolean {
    return this.policy.routes.some(({ hops }) => hops.some((hop) => hop.link === link && hop.gateway === address));
  }

  #apply({ type, flags, body }: NetlinkMessage): void {
    if (type === RTM_NEWROUTE || type === RTM_DELROUTE) this.#routes.apply(type, flags, body);
    else if (type === RTM_NEWNEIGH || type === RTM_DELNEIGH) {
      const neighbour = parseNeighbour(body);
      // Without our entry, the host's rules have no effect. A change of its link has that put back at once.
      if (neighbour && isOurNeighbour(body)) this.#noteLink(neighbour.link);
      else if (neighbour) this.#setNeighbour(neighbourKey(neighbour), type === RTM_NEWNEIGH ? neighbour : undefined);
    } else if (type === RTM_NEWADDR || type === RTM_DELADDR) {
      this.#changed.renewed = true;
      // The address may be back by the time that it is read, but the routes that hung on it are not.
      if (type === RTM_DELADDR) this.#lostAddress(body.readUInt32LE(4));
    } else if ((type === RTM_NEWLINK || type === RTM_DELLINK) && body[0] === 0) {
      // A message with a family is a bridge's or IPv6's, about its own view of the link.
      const link = parseLink(body);
      this.#setLink(link.index, type === RTM_NEWLINK ? link : undefined);
    }
  }

  #setLink(index: number, link: Link | undefined): void {
    const before = this.links.get(index);
    if (isDeepStrictEqual(before, link)) return;
    if (link) this.links.set(index, link);
    else this.links.delete(index);
    this.#changed.links.push(...(before ? [before] : []), ...(link ? [link] : []));
    // A link that comes back under the same index has none of its old routes.
    if (before && (!link || isUp(before) !== isUp(link))) this.#routes.doubtThoseThrough(index);
  }

  #lostAddress(index: number): void {
    this.#noteLink(index);
    this.#routes.doubtThoseThrough(index);
    for (const { prefix } of this.addressesOf(index)) this.#routes.doubtThoseFrom(addressOf(prefix));
  }

  #noteLink(index: number): void {
    const link = this.links.get(index);
    if (link) this.#changed.links.push(link);
  }

  #setNeighbour(key: string, neighbour: Neighbour | undefined): void {
    const after = neighbour?.mac ? neighbour : undefined;
    this.#changed.neighbours ||= summaryOf(this.neighbours.get(key)) !== summaryOf(after);
    if (after) this.neighbours.set(key, after);
    else this.neighbours.delete(key);
  }

  #readLinks(): void {
    const links = new Map(listLinks(Namespace.own.netlink).map((link) => [link.index, link]));
    for (const index of new Set([...this.links.keys(), ...links.keys()])) this.#setLink(index, links.get(index));
  }

  #readAddresses(): void {
    const [before, after] = [this.addresses, listAddresses(Namespace.own.netlink)];
    const [keysBefore, keysAfter] = [new Set(before.map(addressKey)), new Set(after.map(addressKey))];
    for (const address of [...before, ...after])
      if (keysBefore.has(addressKey(address)) !== keysAfter.has(addressKey(address))) this.#noteLink(address.link);
    this.addresses = after;
  }

  #readNeighbours(): void {
    const others = listNeighbours(Namespace.own.netlink, 0, (body) => !isOurNeighbour(body));
    const found = new Map(others.map((neighbour) => [neighbourKey(neighbour), neighbour]));
    for (const key of new Set([...this.neighbours.keys(), ...found.keys()])) this.#setNeighbour(key, found.get(key));
  }
}
