/**
 * The history of flows. The dataplane keeps the entries and counts their packets, in a ring of fixed size. The agent only
 * notes, soon after each entry is made, whose the addresses were and which rules held.
 */

import type { FlowsAnswer, FlowsRequest } from "../control/requests.ts";
import { DesiredStateBuilder } from "../dataplane/desired-state-builder.ts";
import { FLOW_FLAG, LAYOUTS, LOG_ENTRIES, OPENER, OWNER, OWNERS } from "../flow/generated/layouts.ts";
import type { Fields } from "../flow/layouts.ts";
import { DROP_REASONS } from "../flow/reasons.ts";
import type { FlowStore } from "../flow/records.ts";
import { protocolName } from "../model/flow.ts";
import type { FlowRecord, Party } from "../model/flow-history.ts";
import { matchesFilter } from "../model/flow-history.ts";
import { nextSlice } from "../model/slices.ts";
import { Naming } from "./naming.ts";

const ROUND_MS = 250;
/** Naming takes at most this long in a round. What is left waits, until the ring comes round. */
const ROUND_BUDGET_MS = 4;
const ENTRIES_AT_ONCE = 1024;
/** So many kinds of flow are remembered, so that a repeated one is named at no cost. */
const MAX_KINDS = 4096;

const { size: ENTRY, offsets: AT } = LAYOUTS.log_entry;

/** All that the flows between one client and one port have in common. */
type Kind = Omit<FlowRecord, "time" | "node" | "source" | "packets" | "bytes"> & { readonly source: Party };

export class FlowHistory {
  readonly #naming: Naming;
  /** By their places in the ring. */
  readonly #kinds: (Kind | undefined)[] = [];
  readonly #known = new Map<string, Kind>();
  readonly #parties = new Map<string, Party>();
  #revision = -1;
  #source: { flows: FlowStore; builder: DesiredStateBuilder } | undefined;
  #timer: NodeJS.Timeout | undefined;
  #turn: Promise<unknown> = Promise.resolve();
  /** The entries up to this number have been named or lost. It is absent before the first reading. */
  #named: number | undefined;
  /** The entries up to this number are older than the agent. Their addresses may have passed to other pods since. */
  #inherited = 0;
  #lost = 0;

  constructor(naming: Naming) {
    this.#naming = naming;
  }

  /** Reads this dataplane's log from now on or, given none, stops. */
  watch(source: { flows: FlowStore; builder: DesiredStateBuilder } | undefined): void {
    clearInterval(this.#timer);
    this.#source = source;
    if (!source) return;
    // A dataplane that does not answer is the supervisor's concern.
    const attempt = (): void => void this.#catchUp(ROUND_BUDGET_MS).catch(() => {});
    this.#timer = setInterval(attempt, ROUND_MS).unref();
    // All that the first reading finds counts as older than the agent, so it must not wait.
    attempt();
  }

  /** Returns how many flows the history lacks, because they came too fast. */
  async skipped(): Promise<number> {
    const owners = Array.from({ length: OWNERS - 1 }, (_, position) => position + 1);
    const accounts = (await this.#source?.flows.accounts(owners)) ?? [];
    return accounts.reduce((sum, { log_count }) => sum + log_count, this.#lost);
  }

  /** Returns the latest flows that match, the oldest first. `after` is the cursor of an earlier answer. */
  async list(node: string, { filter, last, after = 0 }: FlowsRequest): Promise<FlowsAnswer> {
    await this.#catchUp(Number.POSITIVE_INFINITY);
    const cursor = this.#named ?? 0;
    const bootMs = Date.now() - Number(process.hrtime.bigint() / 1_000_000n);
    const first = Math.max(after <= cursor ? after : 0, cursor - LOG_ENTRIES);
    const flows: FlowRecord[] = [];
    for (let end = cursor; end > first && flows.length < last; ) {
      const start = Math.max(first, Math.floor((end - 1) / ENTRIES_AT_ONCE) * ENTRIES_AT_ONCE);
      const bytes = await this.#read(start, end);
      for (; end > start && flows.length < last; end--) {
        const [at, kind] = [(end - 1 - start) * ENTRY, this.#kinds[(end - 1) % LOG_ENTRIES]];
        if (!kind || numberAt(bytes, at) !== end) continue;
        const source = { ...kind.source, port: bytes.readUInt16BE(at + AT.client_port) };
        if (!matchesFilter(filter, { ...kind, source })) continue;
        const { time, packets, bytes: sizes } = LAYOUTS.log_entry.read(bytes, at);
        const sum = (counts: readonly number[]): number => counts.reduce((a, b) => a + b);
        flows.push({
          time: new Date(bootMs + time * 1000).toISOString().replace(/\.\d+/, ""),
          node,
          ...kind,
          source,
          packets: sum(packets),
          bytes: sum(sizes),
        });
      }
      await nextSlice();
    }
    return { flows: flows.reverse(), cursor, skipped: await this.skipped() };
  }

  /** The entries after the number `start`, up to `end`, must lie in one piece. */
  #read(start: number, end: number): Promise<Buffer> {
    if (!this.#source) throw new Error("no dataplane is running");
    return this.#source.flows.readLog(start % LOG_ENTRIES, end - start);
  }

  #catchUp(budgetMs: number): Promise<void> {
    const turn = this.#turn.then(() => this.#nameNewEntries(budgetMs));
    this.#turn = turn.catch(() => {});
    return turn;
  }

  async #nameNewEntries(budgetMs: number): Promise<void> {
    const newest = (await this.#source?.flows.accounts([OWNER.EVERYONE]))?.[0]?.log_count ?? 0;
    if (!this.#source) throw new Error("no dataplane is running");
    if (this.#named === undefined) this.#inherited = newest;
    else if (newest < this.#named) this.#inherited = 0;
    const isFresh = this.#named === undefined || newest < this.#named;
    const oldest = Math.max(0, newest - LOG_ENTRIES);
    if (!isFresh) this.#lost += Math.max(0, oldest - (this.#named ?? 0));
    let named = (this.#named = isFresh ? oldest : Math.max(oldest, this.#named ?? 0));
    for (let spentMs = 0; named < newest && spentMs < budgetMs; await nextSlice()) {
      const [start, end] = [named, Math.min(newest, (Math.floor(named / ENTRIES_AT_ONCE) + 1) * ENTRIES_AT_ONCE)];
      const bytes = await this.#read(start, end);
      const began = performance.now();
      this.#forgetIfOutdated();
      for (; named < end && performance.now() - began < Math.min(budgetMs - spentMs, 2 * ROUND_BUDGET_MS); named++) {
        const at = (named - start) * ENTRY;
        const isWhole = numberAt(bytes, at) === named + 1;
        this.#kinds[named % LOG_ENTRIES] = isWhole ? this.#kindAt(bytes, at, named < this.#inherited) : undefined;
        this.#lost += Number(!isWhole);
      }
      this.#named = named;
      spentMs += performance.now() - began;
    }
  }

  #forgetIfOutdated(): void {
    const { revision } = this.#naming;
    if (revision === this.#revision && this.#known.size < MAX_KINDS) return;
    this.#revision = revision;
    this.#known.clear();
    this.#parties.clear();
  }

  #kindAt(bytes: Buffer, at: number, isInherited: boolean): Kind {
    const key = bytes.toString("latin1", at + AT.client, at + AT.client_port) + (isInherited ? "*" : "");
    const describe = (): Kind => this.#describe(LAYOUTS.log_entry.read(bytes, at));
    const kind = this.#known.get(key) ?? (isInherited ? withoutNames(describe()) : describe());
    this.#known.set(key, kind);
    return kind;
  }

  #partyAt(address: string): Party {
    const party = this.#parties.get(address) ?? this.#naming.partyAt(address);
    this.#parties.set(address, party);
    return party;
  }

  #describe(entry: Fields<"log_entry">): Kind {
    const { client, server, protocol, server_port: port, flags, audited } = entry;
    const [flow, builder] = [{ client, server, protocol, port }, this.#source?.builder];
    const reason = entry.reason ? (DROP_REASONS[entry.reason] ?? "unknown") : undefined;
    const frontend = { address: entry.destination, port: entry.destination_port };
    const name = builder?.serviceAt({ ...frontend, protocol });
    // A node always reaches its own pods.
    const judged = (flags & FLOW_FLAG.FLOW_OPENER) === OPENER.BY_NODE ? [] : (["egress", "ingress"] as const);
    const policies = reason
      ? [this.#naming.denialOf(flow, reason, entry.rule, builder?.site.policy)]
      : judged.map((direction) => this.#naming.rulingOn(flow, direction)).filter((each) => each?.verdict !== "denied");
    return {
      verdict: reason ? "denied" : audited ? "audited" : "allowed",
      reason,
      protocol: protocolName(protocol),
      source: this.#partyAt(client),
      destination: { ...this.#partyAt(server), port },
      service: name || flags & FLOW_FLAG.FLOW_TO_BACKEND ? { name, ...frontend } : undefined,
      policies: policies.filter((each) => each !== undefined),
    };
  }
}

const withoutNames = ({ source, destination: { address, port }, ...kind }: Kind): Kind => ({
  ...kind,
  source: { address: source.address },
  destination: { address, port },
  policies: [],
});

const numberAt = (bytes: Buffer, at: number): number => bytes.readUIntLE(at + AT.number, 6);
