import type { KubeNode } from "../kube/objects.ts";
import { type ClusterNode, type Tunnel, tunnelBetween } from "./cluster.ts";

const createdOf = ({ peer }: Tunnel): number => (peer as KubeNode).created;

/** One tunnel for each address. A machine that was replaced leaves its Node behind for a while, so the newest has it. */
export class Peers {
  readonly #remoteOf = new Map<string, string>();
  /** By address, newest first. */
  readonly #rivals = new Map<string, Tunnel[]>();

  get tunnels(): Tunnel[] {
    const tunnels: Tunnel[] = [];
    for (const rivals of this.#rivals.values()) tunnels.push(rivals[0] as Tunnel);
    return tunnels;
  }

  /** Gives the names of the other nodes that may have lost or gained an address by it. */
  set(self: ClusterNode, name: string, node: KubeNode | undefined): string[] {
    const tunnel = node && tunnelBetween(self, node);
    const left = this.#revise(this.#remoteOf.get(name), (rivals) => rivals.filter(({ peer }) => peer.name !== name));
    this.#remoteOf.delete(name);
    if (!tunnel || self.addresses.includes(tunnel.remote)) return left;
    this.#remoteOf.set(name, tunnel.remote);
    return [...left, ...this.#revise(tunnel.remote, (rivals) => [...rivals, tunnel])];
  }

  #revise(remote: string | undefined, change: (rivals: Tunnel[]) => Tunnel[]): string[] {
    if (remote === undefined) return [];
    const rivals = change(this.#rivals.get(remote) ?? []).sort((a, b) => createdOf(b) - createdOf(a));
    if (rivals.length > 0) this.#rivals.set(remote, rivals);
    else this.#rivals.delete(remote);
    return rivals.slice(0, 2).map(({ peer }) => peer.name);
  }
}
