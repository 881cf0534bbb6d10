/** Kubernetes' policies in the flow core's tables. Pods with the same rules share one set of rows. */

import { createHash } from "node:crypto";
import { RULING } from "../flow/generated/layouts.ts";
import { type Fields, LAYOUTS } from "../flow/layouts.ts";
import { byAddress, rowHandler, rowKind, TABLE_KIND } from "../flow/row-kind.ts";
import { LIST_ID } from "../flow/struct.ts";
import type { Table, Tables } from "../flow/table.ts";
import { u32 } from "../linux/netlink/attributes.ts";
import { fromNumber } from "../model/address.ts";
import type { Permit } from "../model/network-policy.ts";
import { DIRECTIONS, type Direction, type Isolation, type Restriction } from "../model/network-policy.ts";
import type { Pod } from "../model/pod.ts";
import { podKey } from "../model/pod.ts";
import { forEachInSlices, mapInSlices } from "../model/slices.ts";
import { defineKind, type Handler, handle, type Resource } from "../reconcile/kind.ts";
import { type Block, type PeerRow, PermitTable, type PortSet } from "./permit-table.ts";
import type { Grant } from "./port-rulings.ts";

/** The rules of one tier. `grants` is absent from permits that are not as wanted. */
interface Permits {
  readonly id: string;
  readonly grants: readonly Grant[] | undefined;
}

interface Row {
  readonly table: Table;
  readonly key: Buffer;
  readonly value: Buffer;
}

const permits = defineKind<Permits>(`${TABLE_KIND}permits`, ({ id }) => id);
const isolated = rowKind<Fields<"isolation">>("isolated");

const OPEN = "00".repeat(LIST_ID.size);
/** The bits of a key that come before its address, and before its protocol. */
const [BEFORE_ADDRESS, BEFORE_PROTOCOL] = [64, 104];

const digest = (text: string): string => createHash("sha256").update(text).digest("hex").slice(0, OPEN.length);

const NO_RULES: readonly Permit[] = [];

/** The id leaves the peers out, so that the rows stay where they are while pods come and go. */
function ownPermits(direction: Direction, { permits: own }: Restriction): Permits {
  const rules = own.map(({ policy, rule, ports }) => [policy, rule, ports]);
  return { id: digest(JSON.stringify([direction, rules])), grants: own.map(({ peers, ports }) => ({ peers, ports })) };
}

/**
 * The id has only the names of the ClusterNetworkPolicies, so that the rows also stay when a rule changes. `sharers` tells
 * apart the pods whose rules differ all the same.
 */
function tierPermits(direction: Direction, grants: readonly Permit[], sharers: unknown): Permits | undefined {
  return grants.length > 0
    ? { id: digest(JSON.stringify([direction, summaryOf(grants).id, sharers])), grants }
    : undefined;
}

interface Summary {
  readonly id: string;
  readonly hasDomains: boolean;
}

const summaries = new WeakMap<readonly Permit[], Summary>();

/** Many pods share a tier of thousands of rules, which is then gone through once. */
function summaryOf(tier: readonly Permit[]): Summary {
  const summary = summaries.get(tier) ?? {
    id: digest([...new Set(tier.map(({ policy }) => policy))].join()),
    hasDomains: tier.some(({ domains }) => domains),
  };
  summaries.set(tier, summary);
  return summary;
}

export function isolationResources(pod: Pod, isolation: Isolation): Resource[] {
  const ofTier = (tier: "admin" | "baseline"): (Permits | undefined)[] =>
    DIRECTIONS.map((direction) => {
      const { [tier]: rules = NO_RULES, ownPorts, audited }: Partial<Restriction> = isolation[direction] ?? {};
      const sharers = [tier, summaryOf(rules).hasDomains && podKey(pod), ownPorts, tier === "baseline" && audited];
      return tierPermits(direction, rules, sharers);
    });
  const [admin, baseline] = [ofTier("admin"), ofTier("baseline")];
  const own = DIRECTIONS.map((direction) => {
    const side = isolation[direction];
    return side && !side.open ? ownPermits(direction, side) : undefined;
  });
  const idsOf = (tables: readonly (Permits | undefined)[]): string[] => tables.map((table) => table?.id ?? OPEN);
  const { egress } = isolation;
  const value = {
    admin: idsOf(admin),
    permits: idsOf(own),
    baseline: idsOf(baseline),
    otherwise: DIRECTIONS.map((direction) =>
      isolation[direction]?.audited ? RULING.RULING_AUDIT : RULING.RULING_DENY,
    ),
    holds_answers: [egress?.admin, egress?.baseline].some((rules = NO_RULES) => summaryOf(rules).hasDomains),
    unused: 0,
    epoch: isolation.epoch,
  };
  return [
    ...[...admin, ...own, ...baseline].flatMap((table) => (table ? permits(table) : [])),
    ...pod.addresses.map((key) => isolated({ key, value })),
  ];
}

/** Starts a change for each row, and fails if any does. */
async function changeAll(rows: readonly Row[], change: (row: Row) => unknown): Promise<void> {
  const attempt = async (row: Row): Promise<unknown> => change(row);
  const failures = await mapInSlices(rows, (row) =>
    attempt(row).then(
      () => undefined,
      (error: Error) => error,
    ),
  );
  const failure = (await Promise.all(failures)).find(Boolean);
  if (failure) throw failure;
}

function permitRows(tables: Tables): Handler {
  const [peerTable, portTable] = [tables.get("permitted_peers"), tables.get("permitted_ports")];
  /** These are the permits whose rows are known to be as their table has them. */
  const current = new Map<string, PermitTable>();
  /** And these are the rows of all others. A table of prefixes cannot be asked for those of one id. */
  const doubtful = new Map<string, Row[]>();

  const portRows = (table: string, sets: readonly PortSet[]): Row[] =>
    sets.flatMap(({ id: set, blocks }) =>
      blocks.map(([start, length, ruling]) => {
        const number = { protocol: start >> 16, port: start & 0xffff };
        const key = LAYOUTS.port_key.pack({ length: BEFORE_PROTOCOL + length, table, set, unused: 0, ...number });
        return { table: portTable, key, value: u32(ruling) };
      }),
    );
  const peerRow = (table: string, [start, length]: Block, set = 0): Row => {
    const key = LAYOUTS.peer_key.pack({ length: BEFORE_ADDRESS + length, table, address: fromNumber(start, 6) });
    return { table: peerTable, key, value: u32(set) };
  };
  const peerRows = (id: string, rows: readonly PeerRow[]): Row[] =>
    rows.map(({ block, set }) => peerRow(id, block, set.id));
  const rowsOf = (id: string, { rows, sets }: PermitTable): Row[] => [...peerRows(id, rows), ...portRows(id, sets)];
  const textOf = ({ key, value }: Row): string => key.toString("hex") + value.toString("hex");
  const deleteAll = (rows: readonly Row[]): Promise<void> => changeAll(rows, ({ table, key }) => table.delete(key));

  async function put(wanted: Permits): Promise<void> {
    const { id } = wanted;
    const table = current.get(id) ?? new PermitTable();
    const { newSets, written, deleted, oldSets } = table.update(wanted.grants ?? []);
    const fresh = [...portRows(id, newSets), ...peerRows(id, written)];
    const kept = new Set(doubtful.has(id) ? fresh.map(({ key }) => key.toString("hex")) : []);
    const strays = doubtful.get(id)?.filter(({ key }) => !kept.has(key.toString("hex"))) ?? [];
    const stale = [...deleted.map((block) => peerRow(id, block)), ...portRows(id, oldSets), ...strays];
    try {
      await changeAll(fresh, (row) => row.table.write(row.key, row.value));
      await deleteAll(stale);
      current.set(id, table);
      doubtful.delete(id);
    } catch (error) {
      current.delete(id);
      doubtful.set(id, [...rowsOf(id, table), ...stale]);
      throw error;
    }
  }

  return handle(permits, {
    async list(wanted) {
      current.clear();
      doubtful.clear();
      for (const table of [peerTable, portTable]) {
        await table.forEach((key, value) => {
          const id = LIST_ID.read(key, LAYOUTS.peer_key.offsets.table);
          if (!doubtful.has(id)) doubtful.set(id, []);
          doubtful.get(id)?.push({ table, key: Buffer.from(key), value: Buffer.from(value) });
        });
      }
      const found = new Map([...doubtful.keys()].map((id): [string, Permits] => [id, { id, grants: undefined }]));
      await forEachInSlices(wanted, (each) => {
        const table = new PermitTable();
        table.update(each.grants ?? []);
        const [should, has] = [rowsOf(each.id, table), new Set(doubtful.get(each.id)?.map(textOf))];
        if (should.length !== has.size || !should.every((row) => has.has(textOf(row)))) return;
        found.set(each.id, each);
        current.set(each.id, table);
        doubtful.delete(each.id);
      });
      return [...found.values()];
    },
    fingerprint: async () => `${await peerTable.fingerprint()} ${await portTable.fingerprint()}`,
    create: put,
    update: put,
    async remove({ id }) {
      const table = current.get(id);
      if (table) doubtful.set(id, rowsOf(id, table));
      current.delete(id);
      await deleteAll(doubtful.get(id) ?? []);
      doubtful.delete(id);
    },
    showCommand: () => peerTable.showCommand,
  });
}

export const isolationHandlers = (tables: Tables): Handler[] => [
  permitRows(tables),
  rowHandler(isolated, tables, { keys: byAddress, bytesOf: (value) => LAYOUTS.isolation.pack(value) }),
];
