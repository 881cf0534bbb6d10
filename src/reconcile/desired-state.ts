import { isDeepStrictEqual } from "node:util";
import type { Kind, Resource } from "./kind.ts";

export interface Claim extends Resource {
  readonly owner: string;
  readonly weak: boolean;
}

/** What should exist, grouped by owner (a pod, a peer, a host route), with a note of what changed. */
export class DesiredState {
  readonly #byOwner = new Map<string, Claim[]>();
  readonly #byKind = new Map<string, Map<string, Claim[]>>();
  readonly #changed = new Map<string, Set<string>>();

  /** Replaces what `owner` wants. Where owners want the same key, a weak claim yields. */
  set(owner: string, resources: readonly Resource[], weak = false): void {
    const before = this.#byOwner.get(owner) ?? [];
    const after = resources.map(({ kind, key, spec }): Claim => ({ kind, key, spec, owner, weak }));
    if (before.length === after.length && isDeepStrictEqual(before, after)) return;
    for (const claim of before) {
      const claims = this.#ofKind(claim.kind);
      const others = claims.get(claim.key)?.filter((each) => each !== claim) ?? [];
      if (others.length > 0) claims.set(claim.key, others);
      else claims.delete(claim.key);
      this.touch(claim.kind, claim.key);
    }
    for (const claim of after) {
      const claims = this.#ofKind(claim.kind);
      const others = claims.get(claim.key) ?? [];
      claims.set(claim.key, weak ? [...others, claim] : [claim, ...others]);
      this.touch(claim.kind, claim.key);
    }
    if (after.length > 0) this.#byOwner.set(owner, after);
    else this.#byOwner.delete(owner);
  }

  /** Drops the owners whose names start with `group` and that `keep` does not know. */
  retain(group: string, keep: (name: string) => boolean): void {
    for (const owner of this.#byOwner.keys()) {
      if (owner.startsWith(group) && !keep(owner.slice(group.length))) this.set(owner, []);
    }
  }

  has(owner: string): boolean {
    return this.#byOwner.has(owner);
  }

  get(kind: string, key: string): Claim | undefined {
    return this.#byKind.get(kind)?.get(key)?.[0];
  }

  keys(kind: string): Iterable<string> {
    return this.#ofKind(kind).keys();
  }

  *specs(kind: string): Iterable<unknown> {
    for (const [claim] of this.#ofKind(kind).values()) yield claim?.spec;
  }

  all<Spec>({ kind }: Kind<Spec>): Spec[] {
    return [...this.specs(kind)] as Spec[];
  }

  touch(kind: string, key: string): void {
    const keys = this.#changed.get(kind);
    if (keys) keys.add(key);
    else this.#changed.set(kind, new Set([key]));
  }

  takeChanged(kind: string): ReadonlySet<string> {
    const keys = this.#changed.get(kind) ?? new Set();
    this.#changed.delete(kind);
    return keys;
  }

  #ofKind(kind: string): Map<string, Claim[]> {
    if (!this.#byKind.has(kind)) this.#byKind.set(kind, new Map());
    return this.#byKind.get(kind) as Map<string, Claim[]>;
  }
}
