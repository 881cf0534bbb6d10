import { addressOf, familyOf, hostPrefix, isLinkLocal6 } from "../model/address.ts";
import { type Address, IFA_F, listAddresses, RTM_DELADDR, RTM_NEWADDR } from "./address.ts";
import { type Link, listLinks, parseLink, RTM_DELLINK, RTM_NEWLINK } from "./link.ts";
import { Namespace } from "./namespace.ts";
import {
  isPermanent,
  listNeighbours,
  type Neighbour,
  parseNeighbour,
  RTM_DELNEIGH,
  RTM_NEWNEIGH,
} from "./neighbour.ts";
import { Netlink, type NetlinkMessage, REPLACE } from "./netlink.ts";
import { listRoutes, PROTOCOL, parseRoute, type Route, RTM_DELROUTE, RTM_NEWROUTE, TABLE } from "./route.ts";

/** Links, neighbours, and the addresses and routes of both families. */
const GROUPS = 0x1 | 0x4 | 0x10 | 0x40 | 0x100 | 0x400;

export interface HostChanges {
  /** Everything was read again. */
  readonly all: boolean;
  /** An event, not the caller, made that necessary. */
  readonly stale: boolean;
  /** Neighbours or default routes changed. */
  readonly node: boolean;
  readonly prefixes: ReadonlySet<string>;
}

/** The kernel adds and removes the hops of an IPv6 route one by one, so each is kept as a route of its own. */
const split = (route: Route): Route[] =>
  familyOf(route.prefix) === 6 && route.hops.length > 1
    ? route.hops.map((hop) => ({ ...route, hops: [hop] }))
    : [route];

const identity = ({ metric, type, hops }: Route): string =>
  `${metric} ${type} ${hops.map(({ link, gateway }) => `${link} ${gateway}`).join()}`;

const neighbourKey = ({ link, address }: Neighbour): string => `${link} ${address}`;

/** The host's own configuration, without what tapwright added to it. Events keep it current at a cost per change. */
export class Host {
  links = new Map<number, Link>();
  addresses: Address[] = [];
  /** The main table, by prefix. */
  routes = new Map<string, Route[]>();
  /** Those with a MAC. */
  neighbours = new Map<string, Neighbour>();
  #stale = true;
  #node = false;
  #prefixes = new Set<string>();
  #events: Netlink | undefined;
  #drain: () => void = () => {};

  static read(): Host {
    const host = new Host();
    host.refresh();
    return host;
  }

  /** Starts listening. `changed` only marks work; `refresh` hands the changes over. */
  watch(changed: () => void, ignoreLink: (link: Link) => boolean): void {
    this.#events = new Netlink();
    const event = (message: NetlinkMessage): void => {
      if (this.#note(message, ignoreLink)) changed();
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

  refresh(everything = false): HostChanges {
    this.#drain();
    const changes = { all: everything || this.#stale, stale: this.#stale, node: this.#node, prefixes: this.#prefixes };
    if (changes.all) this.#read();
    this.#stale = this.#node = false;
    this.#prefixes = new Set();
    return changes;
  }

  link(name: string): Link | undefined {
    const links = [...this.links.values()];
    return links.find((link) => link.name === name) ?? links.find((link) => link.altNames.includes(name));
  }

  /** With their prefix lengths, leaving out those that another machine turned out to hold. */
  addressesOf(link: number): Address[] {
    return this.addresses.filter((address) => address.link === link && !(address.flags & IFA_F.DADFAILED));
  }

  /** Those that can be a source now. */
  usableAddressesOf(link: number): Address[] {
    return this.addressesOf(link).filter(({ flags }) => !(flags & IFA_F.TENTATIVE));
  }

  /** Every address at which others can reach the host, as a host prefix. */
  localPrefixes(): string[] {
    const reachable = this.addresses.filter(({ prefix }) => !isLinkLocal6(prefix) && !/^(127\.|::1\/)/.test(prefix));
    return reachable.map(({ prefix }) => hostPrefix(addressOf(prefix)));
  }

  #read(): void {
    const { netlink } = Namespace.own;
    this.#stale = true;
    this.links = new Map(listLinks(netlink).map((link) => [link.index, link]));
    this.addresses = listAddresses(netlink);
    this.routes = new Map();
    for (const route of listRoutes(netlink)) if (this.#concerns(route)) this.#put(route, RTM_NEWROUTE, 0);
    const neighbours = listNeighbours(netlink).filter(({ mac, protocol }) => mac && protocol !== PROTOCOL.OURS);
    this.neighbours = new Map(neighbours.map((neighbour) => [neighbourKey(neighbour), neighbour]));
  }

  #concerns(route: Route | undefined): route is Route {
    return route?.table === TABLE.MAIN && route.protocol !== PROTOCOL.OURS;
  }

  #put(route: Route, type: number, flags: number): void {
    const parts = split(route);
    const gone = new Set(parts.map(identity));
    const kept = (this.routes.get(route.prefix) ?? []).filter(
      (each) => !gone.has(identity(each)) && !(flags & REPLACE && each.metric === route.metric),
    );
    const routes = type === RTM_NEWROUTE ? [...kept, ...parts] : kept;
    if (routes.length > 0) this.routes.set(route.prefix, routes);
    else this.routes.delete(route.prefix);
  }

  /** Whether the message changes anything. */
  #note({ type, flags, body }: NetlinkMessage, ignoreLink: (link: Link) => boolean): boolean {
    if (type === RTM_NEWROUTE || type === RTM_DELROUTE) {
      const route = parseRoute(body);
      if (!this.#concerns(route)) return false;
      this.#put(route, type, flags);
      this.#prefixes.add(route.prefix);
      this.#node ||= route.prefix.endsWith("/0");
      return true;
    }
    if (type === RTM_NEWNEIGH || type === RTM_DELNEIGH) return this.#noteNeighbour(parseNeighbour(body), type);
    if ((type === RTM_NEWLINK || type === RTM_DELLINK) && ignoreLink(parseLink(body))) return false;
    // Linux drops IPv4 routes without a word when their link or address goes, so these call for a full reading.
    this.#stale ||= [RTM_NEWLINK, RTM_DELLINK, RTM_NEWADDR, RTM_DELADDR].includes(type);
    return this.#stale;
  }

  #noteNeighbour(neighbour: Neighbour | undefined, type: number): boolean {
    if (!neighbour || neighbour.protocol === PROTOCOL.OURS) return false;
    const before = this.neighbours.get(neighbourKey(neighbour));
    const after = type === RTM_NEWNEIGH && neighbour.mac ? neighbour : undefined;
    if (after) this.neighbours.set(neighbourKey(neighbour), after);
    else this.neighbours.delete(neighbourKey(neighbour));
    const summary = (each: Neighbour | undefined): string =>
      each && (isPermanent(each) || isLinkLocal6(each.address)) ? `${each.mac} ${isPermanent(each)}` : "";
    const changed = summary(before) !== summary(after);
    this.#node ||= changed;
    return changed;
  }
}
