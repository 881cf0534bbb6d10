/** libbpf, through koffi. It is loaded on first use, since a VPP node need not have it. */
import koffi from "koffi";
import { SystemError } from "../linux/libc.ts";

/** An address in libbpf's memory. */
export type Pointer = bigint;

interface Functions {
  libbpf_set_print(callback: null): void;
  bpf_object__open_file(path: string, options: Buffer): Pointer | null;
  bpf_object__load: { async(object: Pointer, done: (error: Error | null, result: number) => void): void };
  bpf_object__close(object: Pointer): void;
  bpf_object__btf(object: Pointer): Pointer | null;
  btf__raw_data(btf: Pointer, size: Uint32Array): Pointer;
  bpf_object__next_map(object: Pointer, previous: Pointer | null): Pointer | null;
  bpf_object__find_program_by_name(object: Pointer, name: string): Pointer | null;
  bpf_map__name(map: Pointer): string;
  bpf_map__is_internal(map: Pointer): boolean;
  bpf_map__set_autocreate(map: Pointer, create: boolean): number;
  bpf_map__type(map: Pointer): number;
  bpf_map__key_size(map: Pointer): number;
  bpf_map__value_size(map: Pointer): number;
  bpf_map__max_entries(map: Pointer): number;
  bpf_map__map_flags(map: Pointer): number;
  bpf_map__set_max_entries(map: Pointer, entries: number): number;
  bpf_map__reuse_fd(map: Pointer, fd: number): number;
  bpf_map__fd(map: Pointer): number;
  bpf_program__set_autoload(program: Pointer, load: boolean): number;
  bpf_program__fd(program: Pointer): number;
  bpf_obj_pin(fd: number, path: string): number;
  bpf_obj_get(path: string): number;
  bpf_obj_get_info_by_fd(fd: number, info: Uint32Array, size: Uint32Array): number;
  bpf_map_lookup_elem(fd: number, key: Uint8Array, value: Uint8Array): number;
  bpf_map_update_elem(fd: number, key: Uint8Array, value: Uint8Array, flags: number): number;
  bpf_map_delete_elem(fd: number, key: Uint8Array): number;
  bpf_map_get_next_key(fd: number, key: Uint8Array | null, next: Uint8Array): number;
  bpf_map_lookup_batch(
    fd: number,
    from: Uint8Array | null,
    next: Uint8Array,
    keys: Uint8Array,
    values: Uint8Array,
    count: Uint32Array,
    options: null,
  ): number;
  bpf_link_create(program: number, target: number, type: number, options: Buffer): number;
  bpf_link_update(link: number, program: number, options: null): number;
  bpf_link_detach(link: number): number;
  bpf_prog_test_run_opts(program: number, options: Buffer): number;
  libbpf_num_possible_cpus(): number;
  ring_buffer__new(map: number, callback: Pointer, context: null, options: null): Pointer | null;
  ring_buffer__consume(ring: Pointer): number;
  ring_buffer__free(ring: Pointer): void;
}

const SIGNATURES: Readonly<Record<keyof Functions, string>> = {
  libbpf_set_print: "void *(void *)",
  bpf_object__open_file: "void *(const char *, void *)",
  bpf_object__load: "int (void *)",
  bpf_object__close: "void (void *)",
  bpf_object__btf: "void *(void *)",
  btf__raw_data: "void *(void *, void *)",
  bpf_object__next_map: "void *(void *, void *)",
  bpf_object__find_program_by_name: "void *(void *, const char *)",
  bpf_map__name: "const char *(void *)",
  bpf_map__is_internal: "bool (void *)",
  bpf_map__set_autocreate: "int (void *, bool)",
  bpf_map__type: "int (void *)",
  bpf_map__key_size: "uint32_t (void *)",
  bpf_map__value_size: "uint32_t (void *)",
  bpf_map__max_entries: "uint32_t (void *)",
  bpf_map__map_flags: "uint32_t (void *)",
  bpf_map__set_max_entries: "int (void *, uint32_t)",
  bpf_map__reuse_fd: "int (void *, int)",
  bpf_map__fd: "int (void *)",
  bpf_program__set_autoload: "int (void *, bool)",
  bpf_program__fd: "int (void *)",
  bpf_obj_pin: "int (int, const char *)",
  bpf_obj_get: "int (const char *)",
  bpf_obj_get_info_by_fd: "int (int, void *, void *)",
  bpf_map_lookup_elem: "int (int, void *, void *)",
  bpf_map_update_elem: "int (int, void *, void *, uint64_t)",
  bpf_map_delete_elem: "int (int, void *)",
  bpf_map_get_next_key: "int (int, void *, void *)",
  bpf_map_lookup_batch: "int (int, void *, void *, void *, void *, void *, void *)",
  bpf_link_create: "int (int, int, int, void *)",
  bpf_link_update: "int (int, int, void *)",
  bpf_link_detach: "int (int)",
  bpf_prog_test_run_opts: "int (int, void *)",
  libbpf_num_possible_cpus: "int ()",
  ring_buffer__new: "void *(int, void *, void *, void *)",
  ring_buffer__consume: "int (void *)",
  ring_buffer__free: "void (void *)",
};

let functions: Functions | undefined;

export function libbpf(): Functions {
  if (functions) return functions;
  let library: ReturnType<typeof koffi.load>;
  try {
    library = koffi.load("libbpf.so.1");
  } catch (cause) {
    throw new Error("libbpf.so.1 cannot be loaded. Install libbpf 1.0 or later (libbpf1 on Debian and Ubuntu).", {
      cause,
    });
  }
  const bound = Object.entries(SIGNATURES).map(([name, signature]) => [
    name,
    library.func(signature.replace("(", `${name}(`)),
  ]);
  functions = Object.fromEntries(bound) as Functions;
  functions.libbpf_set_print(null);
  return functions;
}

/** libbpf returns errors as negative errno values. */
export function checked(what: string, result: number): number {
  if (result < 0) throw new SystemError(what, -result);
  return result;
}

/** One of libbpf's option structures, each of which starts with its own size. */
export function options(size: number): Buffer {
  const bytes = Buffer.allocUnsafeSlow(size).fill(0);
  bytes.writeBigUInt64LE(BigInt(size));
  return bytes;
}

/** The first words of the kernel's description of a map, program or link. Each starts with its type and id. */
export function infoOf(fd: number, words: number): number[] {
  const info = new Uint32Array(new ArrayBuffer(words * 4));
  checked("read a BPF object", libbpf().bpf_obj_get_info_by_fd(fd, info, Uint32Array.of(words * 4)));
  return [...info];
}
