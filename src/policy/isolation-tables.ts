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

/** `tiers` is absent from permits that are not as wanted. */
interface Permits {
  readonly id: string;
  readonly tiers: Readonly<Record<"admin" | "own" | "baseline", readonly Grant[]>> | undefined;
}

export const grantsOf = ({ tiers }: Pick<Permits, "tiers">): Grant[] =>
  tiers ? [...tiers.admin.map((grant) => ({ ...grant, isAdmin: true })), ...tiers.own, ...tiers.baseline] : [];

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

/**
 * The id leaves the peers out, and all but the names of ClusterNetworkPolicies, so that the rows stay where they are
 * while pods come and go or one of those rules changes. `sharers` tells apart the pods whose rules differ all the same.
 */
function permitsOf(direction: Direction, restriction: Restriction, sharers: unknown): Permits {
  const { admin = NO_RULES, permits: own, baseline = NO_RULES } = restriction;
  const rules = own.map(({ policy, rule, ports }) => [policy, rule, ports]);
  const ofCluster =
    admin.length + baseline.length > 0
      ? [summaryOf(admin).id, summaryOf(baseline).id, restriction.audited, sharers]
      : [];
  return {
    id: digest(JSON.stringify([direction, rules, ...ofCluster])),
    tiers: { admin, own: own.map(({ peers, ports }) => ({ peers, ports })), baseline },
  };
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

const otherwise = ({ open, audited }: Partial<Restriction> = {}): number =>
  open ? RULING.RULING_ALLOW : audited ? RULING.RULING_AUDIT : RULING.RULING_DENY;

export function isolationResources(pod: Pod, isolation: Isolation): Resource[] {
  const { admin = NO_RULES, baseline = NO_RULES } = isolation.egress ?? {};
  const holds_answers = summaryOf(admin).hasDomains || summaryOf(baseline).hasDomains;
  const sides = DIRECTIONS.map((direction) => {
    const side = isolation[direction];
    return side && permitsOf(direction, side, direction === "egress" ? holds_answers && podKey(pod) : side.ownPorts);
  });
  const value = {
    permits: sides.map((side) => side?.id ?? OPEN),
    otherwise: DIRECTIONS.map((direction) => otherwise(isolation[direction])),
    holds_answers,
    unused: 0,
    epoch: isolation.epoch,
  };
  return [
    ...sides.flatMap((side) => (side ? permits(side) : [])),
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
    const { newSets, written, deleted, oldSets } = table.update(grantsOf(wanted));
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
      const found = new Map([...doubtful.keys()].map((id): [string, Permits] => [id, { id, tiers: undefined }]));
      await forEachInSlices(wanted, (each) => {
        const table = new PermitTable();
        table.update(grantsOf(each));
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
