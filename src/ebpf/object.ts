/** Loading the datapath into the kernel. */

import { existsSync } from "node:fs";
import { isDeepStrictEqual } from "node:util";
import koffi from "koffi";
import { LAYOUTS } from "../flow/layouts.ts";
import { newSeed, shapeFor } from "../flow/shape.ts";
import { SystemError } from "../linux/libc.ts";
import { u32 } from "../linux/netlink/attributes.ts";
import { isKernelBefore } from "../linux/process/privileges.ts";
import { packaged } from "../model/paths.ts";
import { parseBtf, type Types } from "./btf.ts";
import { layoutMismatches } from "./layouts.ts";
import { checked, infoOf, libbpf, options, type Pointer } from "./libbpf.ts";
import { mapPin, type Pins, programPin } from "./pins.ts";

export const HOOKED_PROGRAMS = [
  "from_pod",
  "from_network",
  "to_tunnel",
  "from_tunnel",
  "from_wireguard",
  "from_uplink",
  "to_uplink",
  "host_to_pod",
] as const;
/** In the order of `enum tail_call`. */
export const TAIL_CALLS = ["fragment", "icmp_error"] as const;
const PROGRAMS = [...HOOKED_PROGRAMS, ...TAIL_CALLS, "adopt", "explain"];

const LOG_SIZE = 16 * 1024 * 1024;
const KERNEL_TYPES = "/sys/kernel/btf/vmlinux";
const LOG_LINES = 25;
/** Of `struct bpf_object_open_opts`, as far as the kernel log's fields. */
const OPEN_OPTIONS = { size: 80, log: 56, logSize: 64 } as const;
const REASSEMBLIES = 256;
/** The maps of each of these groups describe each other, so all are kept or none. */
const FLOW_MAPS = ["flows", "flow_index", "flow_shape", "accounts", "flow_log"];
const HELD_MAPS = ["datagrams", "reassemblies", "held_datagrams"];
/** The programs mix tail calls with subprograms, which the JIT compiler of each architecture has to support. */
const OLDEST_ON_ARM64 = [6, 0] as const;

export interface LoadOptions {
  readonly fragments: { readonly enabled: boolean; readonly entries: number };
  readonly maxFlows?: number | undefined;
  readonly path?: string;
}

/** The object's file, opened. It holds descriptors once loaded. */
export class BpfObject {
  readonly types: Types;
  /** Whether `load` has made the table of flows, and not taken over a pinned one. */
  hasNewFlows = true;
  readonly #object: Pointer;
  readonly #log = Buffer.allocUnsafeSlow(LOG_SIZE).fill(0, 0, 1);

  constructor(path = packaged("dist/native/datapath.o")) {
    const bpf = libbpf();
    const open = options(OPEN_OPTIONS.size);
    open.writeBigUInt64LE(koffi.address(this.#log), OPEN_OPTIONS.log);
    open.writeBigUInt64LE(BigInt(LOG_SIZE), OPEN_OPTIONS.logSize);
    const object = bpf.bpf_object__open_file(path, open);
    if (!object) throw new SystemError(`open ${path}`, koffi.errno());
    this.#object = object;
    const size = Uint32Array.of(0);
    const btf = bpf.bpf_object__btf(object);
    if (!btf) throw new Error(`${path} has no type information`);
    const data = bpf.btf__raw_data(btf, size);
    this.types = parseBtf(Buffer.from(koffi.view(data, size[0] ?? 0)));
  }

  close(): void {
    libbpf().bpf_object__close(this.#object);
  }

  /** Takes over each pinned map that still has the right shape, with its contents. */
  async load({ fragments, maxFlows }: LoadOptions, pins: Pins | undefined): Promise<void> {
    const bpf = libbpf();
    if (process.arch === "arm64" && isKernelBefore(OLDEST_ON_ARM64))
      throw new Error(`on arm64, the BPF programs need Linux ${OLDEST_ON_ARM64.join(".")} or later`);
    const mismatches = layoutMismatches(this.types);
    if (mismatches.length > 0) throw new Error(mismatches.join("; "));
    const held = Math.min(fragments.entries, REASSEMBLIES);
    // A table of flows that is in use keeps its size unless another is asked for.
    const capacityOf = (name: string): number | undefined => pins?.use(mapPin(name), (fd) => infoOf(fd, 6)[4]);
    const [inUse, wanted] = [{ records: capacityOf("flows"), buckets: capacityOf("flow_index") }, shapeFor(maxFlows)];
    const { records = wanted.records, buckets = wanted.buckets } = maxFlows || !inUse.buckets ? wanted : inUse;
    const sizes: Record<string, number> = {
      datagrams: held,
      reassemblies: held,
      first_pieces: fragments.entries,
      flows: records,
      flow_index: buckets,
    };
    const fitting = new Set<string>();
    for (const [name, map] of this.#maps()) {
      const entries = sizes[name] ?? bpf.bpf_map__max_entries(map);
      checked(`size the map ${name}`, bpf.bpf_map__set_max_entries(map, entries));
      if (!fragments.enabled && HELD_MAPS.includes(name)) bpf.bpf_map__set_autocreate(map, false);
      const [type, flags] = [bpf.bpf_map__type(map), bpf.bpf_map__map_flags(map)];
      const shape = [type, bpf.bpf_map__key_size(map), bpf.bpf_map__value_size(map), entries, flags];
      if (pins?.use(mapPin(name), (fd) => isDeepStrictEqual(infoOf(fd, 6).toSpliced(1, 1), shape))) fitting.add(name);
    }
    for (const group of [FLOW_MAPS, HELD_MAPS])
      if (!group.every((name) => fitting.has(name))) for (const name of group) fitting.delete(name);
    for (const [name, map] of this.#maps())
      if (fitting.has(name))
        pins?.use(mapPin(name), (fd) => checked(`reuse the map ${name}`, bpf.bpf_map__reuse_fd(map, fd)));
    this.hasNewFlows = !fitting.has("flows");
    bpf.bpf_program__set_autoload(this.#program("fragment"), fragments.enabled);
    // The verifier takes up to seconds, so it runs in a thread of the pool.
    const result = await new Promise<number>((resolve, reject) =>
      bpf.bpf_object__load.async(this.#object, (error, code) => (error ? reject(error) : resolve(code))),
    );
    if (result >= 0) {
      const shape = LAYOUTS.flow_shape.pack({ seed: newSeed(), records, buckets, generation: 1, unused: 0 });
      const fd = this.mapFds().get("flow_shape") ?? -1;
      if (this.hasNewFlows) checked("shape the table of flows", bpf.bpf_map_update_elem(fd, u32(0), shape, 0));
      return;
    }
    const log = this.#log
      .toString("utf8", 0, this.#log.indexOf(0))
      .trim()
      .split("\n")
      .slice(-LOG_LINES)
      .map((line) => line.slice(0, 200))
      .join("\n");
    const { message } = new SystemError("the kernel refused the BPF programs", -result);
    // Without its own types, the verifier does not know a function's argument for the packet that it is.
    const lack = existsSync(KERNEL_TYPES)
      ? ""
      : `. They need a kernel with CONFIG_DEBUG_INFO_BTF, and ${KERNEL_TYPES} is missing`;
    throw new Error(`${message}${lack}${log && `. The verifier's log ends:\n${log}`}`);
  }

  /** Pins what was loaded. Returns the pins that it has no use for, which the programs that still run may need. */
  pin(pins: Pins): string[] {
    const bpf = libbpf();
    const maps = [...this.mapFds()].map(([name, fd]) => [mapPin(name), fd] as const);
    const programs = PROGRAMS.map((name) => [programPin(name), this.programFd(name)] as const);
    // libbpf may give a map that it did not create a descriptor of another kind.
    const loaded = new Map(
      [...maps, ...programs].filter(
        ([, fd]) => fd >= 0 && bpf.bpf_obj_get_info_by_fd(fd, new Uint32Array(2), Uint32Array.of(8)) === 0,
      ),
    );
    // An agent that is killed halfway must not leave a mix of two tables of flows that looks whole.
    for (const name of this.hasNewFlows ? FLOW_MAPS : []) pins.unpin(mapPin(name));
    for (const [name, fd] of loaded) pins.pin(name, fd);
    return pins.names().filter((name) => /^(map|program)_/.test(name) && !loaded.has(name));
  }

  /** These two are valid from `load` until `close`. */
  programFd(name: string): number {
    return libbpf().bpf_program__fd(this.#program(name));
  }

  mapFds(): Map<string, number> {
    return new Map([...this.#maps()].map(([name, map]) => [name, libbpf().bpf_map__fd(map)]));
  }

  #program(name: string): Pointer {
    const program = libbpf().bpf_object__find_program_by_name(this.#object, name);
    if (!program) throw new Error(`the BPF object has no program ${name}`);
    return program;
  }

  *#maps(): Iterable<[string, Pointer]> {
    const bpf = libbpf();
    for (
      let map = bpf.bpf_object__next_map(this.#object, null);
      map;
      map = bpf.bpf_object__next_map(this.#object, map)
    ) {
      if (!bpf.bpf_map__is_internal(map)) yield [bpf.bpf_map__name(map), map];
    }
  }
}

export interface Loaded {
  readonly object: BpfObject;
  /** Why the fragment program is not among those loaded, if it is not. */
  readonly withoutFragments: string | undefined;
}

/** Where the kernel refuses the fragment program, loads the rest without it. The caller closes the object. */
export async function loadDatapath(settings: LoadOptions, pins: Pins | undefined, refusal?: string): Promise<Loaded> {
  const object = new BpfObject(settings.path);
  try {
    await object.load(settings, pins);
    return {
      object,
      withoutFragments: settings.fragments.enabled ? undefined : (refusal ?? "it is turned off in the config"),
    };
  } catch (error) {
    object.close();
    if (!settings.fragments.enabled) throw error;
    return loadDatapath(
      { ...settings, fragments: { ...settings.fragments, enabled: false } },
      pins,
      (error as Error).message,
    );
  }
}
