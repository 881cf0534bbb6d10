import { familyOf } from "./address.ts";
import { type ClusterNode, type Tunnel, tunnelBetween } from "./cluster.ts";
import { Table } from "./table.ts";

const createdOf = ({ peer }: Tunnel): number => peer.created ?? 0;

/** One tunnel for each address. A machine that was replaced leaves its Node behind for a while, so the newest has it. */
export class Peers {
  /** The tunnels by the names of their peers. */
  readonly table = new Table<Tunnel>();
  readonly #remoteOf = new Map<string, string>();
  /** The nodes that claim each address, newest first. */
  readonly #rivals = new Map<string, Tunnel[]>();
  readonly #remotes6 = new Set<string>();

  get anyOverIPv6(): boolean {
    return this.#remotes6.size > 0;
  }

  /** Notes that the node `name` has changed or, given `undefined`, has left. */
  set(self: ClusterNode, name: string, node: ClusterNode | undefined): void {
    const before = this.#remoteOf.get(name);
    const tunnel = node && tunnelBetween(self, node);
    const after = tunnel && !self.addresses.includes(tunnel.remote) ? tunnel : undefined;
    const others = (remote: string): Tunnel[] =>
      (this.#rivals.get(remote) ?? []).filter(({ peer }) => peer.name !== name);
    if (before !== undefined && before !== after?.remote) this.#award(before, others(before));
    if (after) {
      this.#remoteOf.set(name, after.remote);
      this.#award(after.remote, [...others(after.remote), after]);
    } else {
      this.#remoteOf.delete(name);
      this.table.set(name, undefined);
    }
  }

  #award(remote: string, rivals: Tunnel[]): void {
    rivals.sort((a, b) => createdOf(b) - createdOf(a) || a.peer.name.localeCompare(b.peer.name));
    for (const [rank, tunnel] of rivals.entries()) this.table.set(tunnel.peer.name, rank === 0 ? tunnel : undefined);
    if (rivals.length === 0) {
      this.#rivals.delete(remote);
      this.#remotes6.delete(remote);
      return;
    }
    this.#rivals.set(remote, rivals);
    if (familyOf(remote) === 6) this.#remotes6.add(remote);
  }
}
